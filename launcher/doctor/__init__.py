"""`gpuplan doctor`: test this machine with models made on the spot."""
