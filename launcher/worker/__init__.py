"""What runs inside a worker process: device set-up, loading, and serving an engine."""
