"""Recurring phrases: their review, the whitelist that workers get, and what it saves."""
