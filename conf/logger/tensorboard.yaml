tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: tensorboard  # relative to the job's output directory
  name: ""
  version: ""
  default_hp_metric: false
