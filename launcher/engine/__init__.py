"""The inference engine: continuous batching over transformers' own model classes, and the other backends."""
