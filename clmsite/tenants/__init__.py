"""Who may call the API, within which limits, and under which policy."""
