"""`gpuplan serve`: HTTP in front of the same pool that `run` uses."""
