"""What the model is: its files, its layers and their sizes."""
