"""Carrying mail to and from coding agents. docs/contributing.md says how."""
