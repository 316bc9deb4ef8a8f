# @package _global_
model:
  learner: hybridml.learners.auto.learner:AutoLearner
  name: auto
  smooth: ${smooth}
  time_budget: ${time_budget}
  term_search: true  # also try a learned factor on each term and constant of typed equations
  # Each candidate is a model and its overrides; null removes one. They start in this order, which
  # matters when time_budget expires. A ratio becomes additive unless all values are positive.
  # from_rows and below_rows limit a candidate to tables of that size.
  candidates:
    extra_trees:
      {model: trees, model.method: extra, model.trees: 150,
       model.reads_mechanism: false, model.options.max_features: 0.7}
    ratio_extra_trees:
      {model: trees, correction: ratio, model.method: extra, model.trees: 150,
       model.logarithms: all, model.pairs: true, model.options.max_features: 0.33}
    ratio_gp:
      {model: gp, correction: ratio, model.smoothness: 3, model.logarithms: all,
       model.group_effects: true, model.tuning_rows: 300, model.iterations: 25}
    long_boosting:
      {from_rows: 4000, model: trees, correction: ratio, model.linear_base: true,
       model.options.objective: huber, model.options.alpha: 0.2, model.options.bagging_freq: 0}
    boosting:
      {model: trees, model.trees: 800, model.options.objective: huber, model.options.alpha: 0.2,
       model.options.learning_rate: 0.1}
    robust_gp:
      {model: gp, correction: ratio, model.smoothness: 1, model.logarithms: all,
       model.group_effects: true, model.robust: true, model.tuning_rows: 300, model.iterations: 20}
    mlp:
      {model: mlp, steps: 2000, model.network.width: 48, model.network.waves: 12,
       model.training.min_share: 0.4}
