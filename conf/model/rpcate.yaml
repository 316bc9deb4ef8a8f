# @package _global_
defaults: [_network, _self_]
lr: 0.04
model:
  name: rpcate
  network:
    _target_: hybridml.networks.rpcate.RPCATE
    w: ${w}
    N: ${N}
    width: 16
    gain: 2.0
    spread: 0.5  # of each layer's initial pre-activations; null keeps Glorot's weights times gain
  training: {min_share: 0.5, adam_beta2: 0.98}
