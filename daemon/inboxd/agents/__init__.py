"""Serving coding agents."""
