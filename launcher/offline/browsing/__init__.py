"""A run's table as `gpuplan show` sees it, from another process and at any moment."""
