"""Running as a process of its own: signals, logs and service managers."""
