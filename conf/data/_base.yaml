# @package _global_
data:
  name: table
  path: null
  sheet: null
  decimal: null
  encoding: null
  delimiter: null
  header: null
  pivot: {names: null, values: null}
  measurements: {path: null, sheet: null, time: null, known_at: null}
  target: null
  features: null
  categorical: []
  mechanism: null
  inputs: {}
  units: {}
  constants: {}
  sigma: null
  group: null
  time: null
  start_time: null
  where: null
  lags: 0
  delay: null
  sort_by: null
  missing_values: []
  keep_suspects: false
