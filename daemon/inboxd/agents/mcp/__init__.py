"""One member's mail as MCP tools, over standard input and output."""
