"""Scores, the verdict and the coverage of intervals."""
