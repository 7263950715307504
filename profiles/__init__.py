"""GPU and server descriptions, as data."""
