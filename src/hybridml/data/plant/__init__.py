"""The simulated distillation column of `data=plant`."""
