"""The score of a fitted formula: its description length, in nats."""
