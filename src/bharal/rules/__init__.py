"""Rule induction: a decision list from a labeled table."""
