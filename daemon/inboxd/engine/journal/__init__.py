"""Who has been given what: one SQLite file that every inboxd process shares."""
