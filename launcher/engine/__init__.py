"""A continuous-batching loop over transformers' own model classes."""
