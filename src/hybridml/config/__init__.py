"""Typed settings, one class for each concern, and the limits on input."""
