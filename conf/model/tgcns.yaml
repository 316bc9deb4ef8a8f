# @package _global_
defaults: [_window, _self_]
lr: 0.01
model:
  name: tgcns
  network:
    _target_: hybridml.networks.tgcns.TGCNS
    w: ${w}
    channels: 16
    layers: 2
  training: {beta: 0.1}
