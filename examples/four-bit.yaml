# Prompts that are already formatted, on replicas of a 4-bit model. `.bin` weights work too.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: "{prompt}"
raw: true
quantize: nf4
max_new_tokens: 300
temperature: 0 # greedy, whatever the next two say
top_p: 0.95
top_k: 5
