"""The dashboard, and in `words` the pieces of text that it shares with the command line."""
