"""Replicas of a model: where they are placed, how they are fed, and how they are replaced when they fail."""
