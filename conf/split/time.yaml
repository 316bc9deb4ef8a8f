# @package _global_
# Test on the latest rows by data.time.
defaults: [auto, _self_]
split: {kind: time}
