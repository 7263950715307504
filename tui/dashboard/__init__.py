"""The live Textual views. Only a command that has a terminal imports them."""
