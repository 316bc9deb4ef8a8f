# @package _global_
# A simulated distillation column with dead time, hourly lab values and drift. Needs no network.
defaults: [_base, _self_]
data:
  name: plant
  target: impurity
  features: [feed, reflux, top_temperature, pressure]
  time: time
  lags: auto
  delay: 2h
