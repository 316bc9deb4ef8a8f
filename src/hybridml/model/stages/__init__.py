"""The stages of a prediction: history, physics, residual, guard, feedback and interval."""
