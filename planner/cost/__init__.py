"""The memory and the time that a layout takes."""
