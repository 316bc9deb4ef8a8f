# @package _global_
# split.column marks each row train or test.
defaults: [auto, _self_]
split: {kind: column}
