"""The training loop of the JAX peers. It is not part of the package.

The whole loop is under `jit`, with the members under `vmap` and the data already on the device.
Every step uses all rows, because sampling would need one compilation for each row count.
"""

import pickle
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax_baselines
import jax_rpcate
import optax


class PeerConfig(NamedTuple):
    model: str
    w: int
    steps: int
    beta: float
    momentum: float | None  # None selects Adam


def compute_loss(config: PeerConfig, weights, x, y):
    """One member's loss."""
    if config.model == "dinn":
        return jax_baselines.compute_dinn_loss(weights, x, y)
    if config.model == "rpcate":
        output = jax_rpcate.run_rpcate(weights, x, config.w)
    else:
        output = jax_baselines.WINDOW_NETWORKS[config.model](weights, x)
    return optax.huber_loss(output, y, delta=config.beta).mean() / config.beta


@partial(jax.jit, static_argnums=0)
def train_members(config: PeerConfig, weights, x, y, lr):
    """x is (members, rows, ...) and y (members, rows). Returns the trained weights."""
    schedule = optax.cosine_onecycle_schedule(config.steps, 1.0)
    create = optax.adam if config.momentum is None else partial(optax.sgd, momentum=config.momentum)
    optimizer = create(lambda step: lr * schedule(step))
    compute_gradient = jax.grad(partial(compute_loss, config))

    def train_member(weights, x, y):
        def run_step(_, state):
            weights, moments = state
            updates, moments = optimizer.update(compute_gradient(weights, x, y), moments)
            return optax.apply_updates(weights, updates), moments

        return jax.lax.fori_loop(0, config.steps, run_step, (weights, optimizer.init(weights)))[0]

    return jax.vmap(train_member)(weights, x, y)


if __name__ == "__main__":  # runs the jobs that the benchmark wrote to a file
    for config, *arguments in pickle.loads(Path(sys.argv[1]).read_bytes()):
        jax.block_until_ready(train_members(PeerConfig(*config), *arguments))
