"""A run's rows, work items and journal."""
