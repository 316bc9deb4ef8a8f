"""The extended Kalman filter that tracks a run.

`algebra`, `transition` and `buffer` are step functions, as `kernels.online` defines them, so
training, `predict`, streams and exports run one source. Only `transition.solve_span` differs:
`compiled` replaces it by the package's solver, and an export by an integrator that it contains.
"""
