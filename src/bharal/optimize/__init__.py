"""Optimization of any function: search spaces, a table of trials, and ask-and-tell methods."""
