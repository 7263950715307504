# Several questions about each document. The document comes first, so its rows share a prefix, which is computed once.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: |
  {dialogue}

  {question} Answer in a few words.
max_new_tokens: 8
