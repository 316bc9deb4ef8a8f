"""The physics: a formula, a built-in correlation, a column of the table, or a Python function."""
