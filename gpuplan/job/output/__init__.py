"""Answers, their columns and their summaries."""
