# @package _global_
# RP-CATE over its window and its number of blocks: hybridml train experiment=rpcate_grid
defaults:
  - override /model: rpcate

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      w: 9,25
      N: range(1,6)
