"""Telling which inboxes to scan, and when: from file events, and from a sweep."""
