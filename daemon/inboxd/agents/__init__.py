"""Carrying mail to and from coding agents. docs/architecture.md follows a message through."""
