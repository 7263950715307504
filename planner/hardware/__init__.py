"""What the machine has: devices, their free memory, and their links."""
