"""What the users of one machine tell each other, with no daemon: asks for memory, offers of it, and the queue."""
