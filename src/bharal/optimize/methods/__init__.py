"""The optimization methods. Each is a class with explicit state, behind `ask` and `tell`."""
