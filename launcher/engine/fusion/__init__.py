"""Put fused kernels into transformers' modules, while the model's own forward goes on calling them.

A name does not say what a module computes. So each is first run on the CPU in float32, and is replaced only if it
gives the kernel's formula. Whatever does not is left as it is.
"""
