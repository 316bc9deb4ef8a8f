# @package _global_
defaults: [_window, _self_]
lr: 0.06
model:
  name: tcn
  network:
    _target_: hybridml.networks.tcn.TCN
    levels: 3
    channels: 16
    kernel: 3
    dropout: 0.0
