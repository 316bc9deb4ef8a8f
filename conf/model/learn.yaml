# @package _global_
# Fits the constants and each learn(...) inside data.mechanism. It is the default for such equations.
model:
  learner: hybridml.learners.terms:TermLearner
  name: learn
  units: null  # hidden units in each learn; null gives 4, and 4 more for each argument
  ridge: null  # null chooses it out of fold
  starts: 3
  tolerance: 1e-4  # of the solver, while fitting
  training:
    steps: 50  # of Levenberg-Marquardt, at most, for each ridge
