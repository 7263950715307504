"""Checkpoints that are stored quantized."""
