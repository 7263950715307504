"""The job file: its keys, and the types of their values."""
