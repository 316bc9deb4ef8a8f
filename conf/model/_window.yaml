# @package _global_
# The base config of the networks that read windows.
defaults: [_network, _self_]
steps: 1500
batch_rows: 96
model:
  window: ${w}
  training: {min_share: 0.5}
