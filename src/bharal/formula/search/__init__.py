"""The search engines, and the scheduler that divides work between them."""
