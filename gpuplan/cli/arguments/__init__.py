"""What several commands parse."""
