"""The `inboxd` command."""
