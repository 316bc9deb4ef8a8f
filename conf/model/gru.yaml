# @package _global_
defaults: [_window, _self_]
lr: 0.03
model:
  name: gru
  network:
    _target_: hybridml.networks.recurrent.Recurrent
    cell: gru
    width: 30
