# Every key is described in docs/settings.md. A model's file may set its own lr, steps and so on.
defaults:
  - _self_
  - data: fluids
  - split: auto
  - trainer: cpu
  - logger: tensorboard
  - model: rpcate
  - override hydra/launcher: joblib

w: 25
N: 2
lr: 0.02
steps: 3000
batch_rows: 1024
smooth: false
time_budget: 240

correction: auto
always_correct: false
rising: []
falling: []
members: 5
validation: folds
seed: 0

level: 0.9
side: both
confidence: null
group_offsets: any
bounds: {low: null, high: null, max_correction: null}
extrapolation: {reach: 0.05, fade: 0.3, reach_without_mechanism: 1.0}

callbacks: {}
out: null
overwrite: false

# Hydra writes no logs and no config copies: a job records its own.
hydra:
  run: {dir: ''}  # either dir, once set, acts as out
  sweep: {dir: ''}
  output_subdir: null
  job: {name: hybridml, chdir: false}
