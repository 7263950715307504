"""What fits: hardware snapshot, model shape, footprint and layout search."""
