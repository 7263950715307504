"""Pipeline and tensor parallelism within a replica."""
