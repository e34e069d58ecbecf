"""Waking a terminal agent, by pasting one fixed line into its tmux pane when that is safe."""
