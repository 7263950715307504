dtype: float32
tasks:
  say: {model: model, prompt: "Say {text}", temperature: 0.9, max_new_tokens: 6}
  like: {model: HuggingFaceTB/SmolLM2-135M-Instruct, kind: score, chat: false, prompt: "{text}", pair: "{other}"}
  embed: {model: sentence-transformers/all-MiniLM-L6-v2, prompt: "{text}"}
  rate: {model: cross-encoder/ms-marco-MiniLM-L6-v2, kind: classify, prompt: "{text}"}
metrics:
  - {use: [rouge], reference: text, prediction: other}
