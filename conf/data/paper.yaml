# @package _global_
# The RP-CATE authors' petroleum fractions, with their Lee-Kesler column and their test rows.
defaults: [_base, _self_]
data:
  name: paper
  target: omega
  features: [Tbr, Kw, Pc]
  mechanism: omega_lk
  sort_by: Tbr
