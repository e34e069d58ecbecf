"""`inboxd launch`: what is the same for every coding agent. The rest is in ../clients."""
