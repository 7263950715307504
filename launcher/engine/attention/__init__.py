"""Attention backends: each reads and writes the KV cache in its own way."""
