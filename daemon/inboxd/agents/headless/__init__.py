"""Members with no terminal: any agent that speaks the Agent Client Protocol, as a handler.

`handler` gives each message a turn, with a prompt from `prompts`. `failures` reads an agent's
errors, and `setbacks` decides when a conversation is given up. `member` has a member's row, its
permission requests and its notes to senders, and `conversations` decides which agents run.
`process` is one of them, `turn` reads what it says, and `background` follows it between prompts.
"""
