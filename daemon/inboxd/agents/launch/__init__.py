"""`inboxd launch`: the process that starts an agent, and the hook that calls that process."""
