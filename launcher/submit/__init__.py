"""Batch scripts for Slurm, Grid Engine and PBS."""
