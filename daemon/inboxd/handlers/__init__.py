"""What a delivery runs: a callback, a command, a notification or a nudge."""
