# An OpenAI batch file, as it is. `python examples/tables.py` makes chats.jsonl.
model: HuggingFaceTB/SmolLM2-135M-Instruct
messages: "{body.messages}"
max_new_tokens: 30
keep: custom_id
