# @package _global_
# Test on random rows. Rows with identical inputs stay together.
defaults: [auto, _self_]
split: {kind: random}
