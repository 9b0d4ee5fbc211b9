"""Formulas, with their estimates, noise models and intervals."""
