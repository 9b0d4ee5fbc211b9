"""Finding differential and difference equations from time series, using the formula search."""
