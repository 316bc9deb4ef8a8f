"""model=equation: a short formula that a person can read."""
