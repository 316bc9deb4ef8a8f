# @package _global_
# The base config of every network, including user-defined ones.
model:
  learner: hybridml.learners.network.learner:NetworkLearner
  logarithms: true  # of the inputs that span decades
  reads_mechanism: true  # as one more feature
  window: null  # a number gives the network windows of the sorted rows
  dinn: null
  training:
    lr: ${lr}
    steps: ${steps}
    batch_rows: ${batch_rows}
    optimizer: adam
    momentum: 0.9
    adam_beta2: 0.999  # the decay of Adam's second moment
    schedule: one_cycle
    loss: smooth_l1
    beta: 0.02  # where smooth L1 turns quadratic, in standard deviations of the residual
    l2: 0.0  # the λ of RP-CATE's Eq. 15
    weight_decay: 0.0
    clip: null
    min_share: 1.0  # a step uses between this fraction of its rows and all of them
