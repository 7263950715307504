"""Decide how a model runs on a machine: its backend, precision, parallel layout and batch limits."""
