"""Attention backends. Each owns its layout of the KV cache, and its metadata for a step."""
