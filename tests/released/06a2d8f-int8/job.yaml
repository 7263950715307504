dtype: float32
quantize: int8
tasks:
  result: {model: model, prompt: "Say {text}", temperature: 0.9, max_new_tokens: 6}
