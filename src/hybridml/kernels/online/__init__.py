"""The step functions of the stages with state, each of which advances a group by one row.

One source serves every use: numba compiles it for training, `predict` and streams, the `.py` export
contains it, and `exporters/languages/translator.py` prints it as C. So it keeps to what all three
accept: annotated arguments, loops over scalars, views of arrays, module constants, no allocation.
Missing values are detected by `isnan`, since fast-math may optimise `isfinite` to true.
"""
