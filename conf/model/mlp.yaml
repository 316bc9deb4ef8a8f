# @package _global_
defaults: [_network, _self_]
lr: 0.02
steps: 3000
batch_rows: 128
model:
  name: mlp
  network:
    _target_: hybridml.networks.mlp.PeriodicMLP
    width: 96
    depth: 2
    waves: 16
    frequency: 0.5
  training: {beta: 0.01, weight_decay: 0.03, min_share: 0.3}
