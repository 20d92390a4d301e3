"""Finding recurring phrases in logs, and measuring what they save. No model is needed."""
