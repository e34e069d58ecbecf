"""Scratch set-ups and trials, shared by the scripts and the tests."""
