"""The web console: its shell, users and roles."""
