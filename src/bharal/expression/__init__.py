"""Expression trees: parsing, evaluation, simplification and printing."""
