"""Giving memory back in mid-run, and taking it again."""
