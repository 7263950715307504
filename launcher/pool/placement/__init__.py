"""Where replicas go, by what is free now."""
