# @package _global_
defaults: [_window, _self_]
lr: 0.06
model:
  name: lstm
  network:
    _target_: hybridml.networks.recurrent.Recurrent
    cell: lstm
    width: 16
