# @package _global_
# Simulated buildings. The target is heating or cooling.
defaults: [_base, _self_]
data:
  name: energy
  target: heating
  features: [relative_compactness, surface_area, wall_area, roof_area, overall_height,
             orientation, glazing_area, glazing_distribution]
