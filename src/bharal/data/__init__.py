"""Named, typed columns, and their encoding as numbers."""
