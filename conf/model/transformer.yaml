# @package _global_
defaults: [_window, _self_]
N: 1
lr: 0.01
model:
  name: transformer
  network:
    _target_: hybridml.networks.transformer.Transformer
    w: ${w}
    N: ${N}
    width: 24
    heads: 2
  training: {beta: 0.1}
