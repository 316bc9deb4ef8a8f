# @package _global_
model:
  learner: hybridml.learners.gp:GpLearner
  name: gp
  logarithms: true
  reads_mechanism: true
  smoothness: 5  # Matérn 5/2; or 3, or 1
  max_rows: 2000  # a larger table uses a sparse approximation with half this many centres
  tuning_rows: 600  # the sample size for optimising the hyperparameters
  iterations: 40
  group_effects: false  # fit a random offset per group, and exclude it from predictions
  robust: false  # downweight outliers with Huber weights
