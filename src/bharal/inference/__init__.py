"""Likelihoods, parameter estimation, covariance, snapping and rounding."""
