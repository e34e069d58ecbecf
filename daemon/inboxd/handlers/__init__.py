"""What a delivery runs: a callback, a command, an agent, a notification or a nudge."""
