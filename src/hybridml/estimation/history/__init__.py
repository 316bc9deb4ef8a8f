"""Fits the history stage: which lags and moving means the model reads."""
