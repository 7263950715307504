"""`gpuplan run --ray`: a pool on each node of a Ray cluster, and one supervisor over them."""
