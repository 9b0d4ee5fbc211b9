"""Sparse regression over a large library of products, for sums and quotients of many terms."""
