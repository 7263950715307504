# One sentence for each conversation. For a 70B model on a shared server, change only `model`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: |
  {dialogue}
  Summarise this conversation in one sentence.
max_new_tokens: 40
