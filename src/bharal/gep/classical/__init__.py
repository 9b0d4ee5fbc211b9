"""Gene expression programming as Ferreira (2001) states it."""
