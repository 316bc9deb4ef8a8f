# @package _global_
# 140 reference fluids (Huber, Lemmon, Bell and McLinden 2022). Needs no network.
defaults: [_base, _self_]
data:
  name: fluids
  target: omega
  features: [Tbr, Tc, Pc]
  mechanism: lee_kesler
  units: {Tb: K, Tc: K, Pc: Pa}
