"""Doing it: the supervisor, its workers and their engine, and the journal."""
