"""`inboxd launch`: setting an agent up for one run, and the hook that every agent runs."""
