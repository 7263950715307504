# A cross-encoder gives each pair a `score`: here, how well a dialogue answers one query.
model: cross-encoder/ms-marco-MiniLM-L6-v2
prompt: What medicines does the patient take?
pair: "{dialogue}"
