"""The operator's charts, read from the rollups."""
