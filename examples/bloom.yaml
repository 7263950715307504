# For `serve` and `bench` on eight A100-40GB: see docs/clusters.md. Needs: pip install bitsandbytes
model: bigscience/bloom
quantize: int8
max_new_tokens: 100
