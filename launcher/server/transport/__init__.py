"""Sockets, and who and what may come through them."""
