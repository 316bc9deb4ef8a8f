"""The solver that an export contains, as step functions, and the graphs of its equations."""
