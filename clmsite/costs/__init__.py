"""What prompts cost with and without the cache, at prices that the operator sets."""
