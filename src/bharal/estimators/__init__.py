"""scikit-learn adapters: each validates its input, calls one job, and keeps the result."""
