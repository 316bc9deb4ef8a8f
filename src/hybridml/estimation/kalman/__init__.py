"""Fits the state filter: its noise levels, and the calibration of its forecasts."""
