"""Members in a terminal: the host that holds an agent's mail, and the courier that it runs."""
