# @package _global_
defaults: [_window, _self_]
lr: 0.01
model:
  name: rada
  network:
    _target_: hybridml.networks.rada.RADA
    w: ${w}
    channels: 16
    layers: 3
