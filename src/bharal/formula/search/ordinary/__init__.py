"""The models that an analyst would try first, found without randomness."""
