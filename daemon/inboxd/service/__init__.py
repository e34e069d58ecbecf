"""Running as a process of its own: signals, logs, service managers and MCP."""
