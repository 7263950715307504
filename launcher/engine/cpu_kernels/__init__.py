"""Kernels in C for a CPU, each with the function that calls it. The node's compiler builds them on first use."""
