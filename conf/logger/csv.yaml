csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: csv  # relative to the job's output directory
  name: ""
  version: ""
