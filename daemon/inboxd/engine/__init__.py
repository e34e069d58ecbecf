"""The way of a message: watch, scan, journal, dispatch, mark read."""
