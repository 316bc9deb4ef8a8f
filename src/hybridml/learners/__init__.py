"""The ways to learn what the mechanism misses, one in each module or package."""
