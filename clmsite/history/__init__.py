"""Conversations that outgrow the window: their plans, summaries and sessions."""
