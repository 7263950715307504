"""The form of an answer, and its way from tokens back to text. The engine uses this too."""
