"""Ranking, finalizing and verifying the candidate formulas."""
