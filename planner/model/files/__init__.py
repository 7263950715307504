"""A model's files: on the Hub, in the cache or in a folder."""
