"""The supervisor's side of `gpuplan.load`."""
