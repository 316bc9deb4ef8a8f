"""The compiled solver of equations, with its derivatives."""
