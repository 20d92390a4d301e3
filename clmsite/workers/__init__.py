"""Runs the engine outside the web process."""
