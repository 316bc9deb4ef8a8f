# @package _global_
# Test on whole groups of data.group.
defaults: [auto, _self_]
split: {kind: group}
