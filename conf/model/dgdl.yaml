# @package _global_
defaults: [_window, _self_]
lr: 0.01
model:
  name: dgdl
  network:
    _target_: hybridml.networks.dgdl.DGDL
    w: ${w}
    channels: 8
    hops: 2
    beta: 0.5
