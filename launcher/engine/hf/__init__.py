"""Every place where the engine hooks into, or patches, transformers' models."""
