"""Run the convolutions and scans of recurrent layers over a packed batch, with a state for each sequence."""
