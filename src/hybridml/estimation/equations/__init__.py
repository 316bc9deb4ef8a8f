"""Fitting the constants and the `learn` terms inside equations, with or without states."""
