"""Plain text, for pipes and for terminals with no dashboard."""
