# @package _global_
model:
  learner: hybridml.learners.linear:LinearLearner
  name: linear
  logarithms: false
  reads_mechanism: true
  huber: 3.0  # the Huber threshold, in multiples of the median absolute error
