"""A job's steps, and what feeds their models."""
