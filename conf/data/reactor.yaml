# @package _global_
# Fifteen simulated runs of a fed-batch reactor, whose growth is inhibited by its substrate.
defaults: [_base, _self_]
data:
  name: reactor
  group: batch
  time: t
  target: [X, S]
  constants: {mu_max: 0.3, Ks: 1, Y: 0.5}
  mechanism: |
    mu = mu_max * S / (Ks + S) * exp(learn(S, T))
    dX/dt = (mu - feed / V) * X
    dS/dt = -mu * X / Y + feed / V * (S_in - S)
    dV/dt = feed
    V(0) = 1.5
