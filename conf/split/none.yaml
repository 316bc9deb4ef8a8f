# @package _global_
# No test rows: fit on everything.
defaults: [auto, _self_]
split: {kind: none}
