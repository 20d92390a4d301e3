"""Rules that watch the rollups and the workers, and tell operators when to look."""
