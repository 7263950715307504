"""Screens and text. They draw snapshots and events, and decide nothing."""
