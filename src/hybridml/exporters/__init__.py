"""A saved model in formats that other programs run."""
