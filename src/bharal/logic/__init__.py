"""Logic synthesis: simulated annealing over circuits that are exact on a truth table."""
