"""What crosses between processes: commands, events, worker messages, and the channel that carries them."""
