"""Plumbing that any layer may import. It knows nothing of mail."""
