"""Multigene GEP: sums of genes with least-squares coefficients."""
