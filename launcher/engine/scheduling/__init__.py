"""Which tokens go into each step of the native engine. Nothing here holds a tensor."""
