"""The simulated fed-batch reactor of `data=reactor`."""
