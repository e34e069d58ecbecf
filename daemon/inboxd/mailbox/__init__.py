"""Teams and inboxes on disk: synchronous, and usable with no journal or daemon."""
