# @package _global_
# Test on the top or bottom (split.side) of split.column.
defaults: [auto, _self_]
split: {kind: extrapolate}
