model: model
dtype: float32
max_new_tokens: 6
tasks:
  say: {prompt: "Say {text}", temperature: 0.9, n: 2}
  judge: {prompt: "Rate {text}", fields: {score: 1..5}}
metrics:
  - {use: [rouge], reference: text, prediction: other}
