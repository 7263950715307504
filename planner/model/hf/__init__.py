"""Build transformers' models on the meta device, trace them and intercept them."""
