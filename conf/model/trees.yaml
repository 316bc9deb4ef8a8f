# @package _global_
model:
  learner: hybridml.learners.trees:TreesLearner
  name: trees
  logarithms: true
  reads_mechanism: true
  method: boosted  # LightGBM; or extra, for scikit-learn's extremely randomised trees
  trees: 1500
  linear_base: false  # fit the trees to the residuals of a linear model
  pairs: false  # also split on the ratios and differences of two inputs
  options: {}  # passed to the library
