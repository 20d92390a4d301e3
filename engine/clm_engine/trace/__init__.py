"""Replays recorded requests against a cache of any size, without a model."""
