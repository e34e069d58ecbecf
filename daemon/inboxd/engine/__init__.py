"""The way of a message: detect, ingest, schedule, run, and mark read."""
