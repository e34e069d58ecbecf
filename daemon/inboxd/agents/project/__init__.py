"""Projects: agents that are started as usual, and join their project's team by themselves."""
