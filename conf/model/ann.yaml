# @package _global_
defaults: [_network, _self_]
lr: 0.1
steps: 10000
batch_rows: 256
model:
  name: ann
  network:
    _target_: hybridml.networks.ann.ANN
    width: 48
    gain: 1.0
  training: {optimizer: momentum, momentum: 0.98, loss: mse}
