"""The recursive regressions behind the feedback stage."""
