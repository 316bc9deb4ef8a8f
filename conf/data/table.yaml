# @package _global_
# Your own file: set data.path and data.target.
defaults: [_base, _self_]
