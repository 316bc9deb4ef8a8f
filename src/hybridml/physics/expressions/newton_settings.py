"""Settings of the damped Newton method, shared so that both evaluators select the same root.

A step that increases the scaled residual is retried with `BACKTRACK_FACTOR` times its length.
An unknown keeps the sign of its guess where it can: a step across zero is replaced by one that
multiplies the unknown by its ratio to the guess, clipped to `SHRINK_LIMITS`, until that ratio is
below `CROSSING_RATIO`. Otherwise a rate such as C / (K + C) would converge to a negative root.
"""

BACKTRACK_FACTOR = 0.25
SHRINK_LIMITS = (1e-8, 0.1)
CROSSING_RATIO = 1e-20
RESIDUAL_TOLERANCE = 1e-12  # relative to the sum of the magnitudes that enter the residual
