"""MAP-Elites over nested sums of products."""
