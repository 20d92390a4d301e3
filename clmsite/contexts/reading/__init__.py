"""From a file to its text. Nothing here imports Django."""
