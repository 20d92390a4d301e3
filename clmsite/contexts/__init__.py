"""Named contexts: documents that stay warm, and that a chat names in place of sending them."""
