# @package _global_
# Predict each row once, over split.folds fits; the saved model is fitted on all rows.
defaults: [auto, _self_]
split: {kind: kfold}
