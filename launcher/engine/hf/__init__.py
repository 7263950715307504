"""The hooks and patches that let the native engine run transformers' own attention and layers."""
