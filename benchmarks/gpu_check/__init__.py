"""Check a real card in under 10 minutes, with no network, and write one report. See docs/gpu-check.md."""
