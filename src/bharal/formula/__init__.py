"""Symbolic regression: from a table to a readable formula."""
