# A model with a classification head gives `label` and `label_prob`.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
prompt: "{dialogue}"
include: probabilities
