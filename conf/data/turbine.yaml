# @package _global_
# A year of hourly gas turbine data, tested on its last hours. CO and NOX are outputs, so unused.
defaults: [_base, _self_]
data:
  name: turbine
  target: TEY
  features: [AT, AP, AH, AFDP, GTEP, TIT, TAT, CDP]
  time: hour
