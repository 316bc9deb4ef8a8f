# @package _global_
# Fits data.constants and learns nothing else.
model:
  learner: hybridml.learners.terms:NoLearner
  name: none
