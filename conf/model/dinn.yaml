# @package _global_
defaults: [ann, _self_]
model:
  name: dinn
  dinn:
    lam: 1.0  # λ/(1 + λ) weights the squared error, and 1/(1 + λ) the correlations
    goal: 0.0001  # a member stops once every input's correlation is this close to the data's
