# @package _global_
# A short correction in closed form. It is printed, and the model computes exactly that text.
defaults: [learn, _self_]  # for a mechanism with learn(...), whose networks become formulas
model:
  learner: hybridml.learners.equation.learner:EquationLearner
  name: equation
  max_numbers: 15  # the most fitted numbers in the formula; the folds may choose fewer
  max_rows: 2500  # a larger table is searched on this many of its rows
  form: ${correction}  # auto tries both a sum and a factor
