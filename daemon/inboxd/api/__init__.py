"""The calls that `inboxd` exports and the command line is built on."""
