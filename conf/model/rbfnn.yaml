# @package _global_
defaults: [_network, _self_]
steps: 3000
batch_rows: 256
lr: 0.01
model:
  name: rbfnn
  network:
    _target_: hybridml.networks.rbfnn.RBFNN
    centres: 60
    ridge: 1.0
  training: {beta: 0.1}
