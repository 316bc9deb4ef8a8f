# @package _global_
defaults: [rpcate, _self_]
model:
  name: rpcate_no_attention
  network: {w: null}
