"""Fits the feedback stage: which recursive regressions correct the model online."""
