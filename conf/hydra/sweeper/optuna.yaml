# Searches for the lowest out-of-fold MAE; see docs/sweeps.md.
n_trials: 30
n_jobs: 2  # trials that are proposed together. It changes the search, so it is not the core count
n_startup_trials: 10  # sampled at random
seed: 0
params: null
