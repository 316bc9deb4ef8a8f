"""`optimize` and `suggest`, on the predictions and the sensitivities of a `Simulator`."""
