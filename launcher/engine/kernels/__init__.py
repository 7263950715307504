"""Triton kernels, each with the function that launches it. Only a fast path's trial may import these modules.

Triton comes with CUDA builds of torch alone, and needs the host's C compiler. It compiles a kernel again for each
value of a `constexpr`, and for each argument that is or is not a multiple of 16. So whatever changes from step to
step is listed in `do_not_specialize`, which keeps each kernel to a few variants.
"""
