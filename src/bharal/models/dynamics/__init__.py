"""Systems of differential or difference equations."""
