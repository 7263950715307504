"""From a row's cells to the tokens that a model reads."""
