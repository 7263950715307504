"""What is faster than the portable path on some device, and the warm-up checks that each must pass."""
