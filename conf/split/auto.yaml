# @package _global_
# By split.column, data.time or data.group if one is set, and otherwise at random.
split:
  kind: auto
  column: null
  seed: 0
  test_fraction: 0.2
  side: top
  folds: 5
