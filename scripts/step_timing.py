"""Times training steps against the JAX peers, on the CPU or on a GPU."""

import copy
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from hybridml.learners.network.datamodule import ResidualDataModule
from hybridml.learners.network.dinn import DinnModule
from hybridml.learners.network.module import ResidualModule
from hybridml.learners.network.trainer import train
from hybridml.learners.task import Monitor

MEMBERS, W = 5, 25
PEER_MODELS = ("rpcate", "lstm", "gru", "transformer", "tcn", "dinn")


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def create_module(row_count: int, feature_count: int, **overrides) -> ResidualModule:
    """A module in which every member trains on exactly `row_count` rows in every step."""
    options = {
        "members": MEMBERS,
        "validation": "none",
        "batch_rows": row_count,
        "model.reads_mechanism": False,
        "model.training.min_share": 1,
        **({"model.dinn.goal": 0} if overrides.get("model") == "dinn" else {}),
        **overrides,
    }
    torch.manual_seed(0)
    x = torch.randn(row_count, feature_count, dtype=torch.float64)
    data = ResidualDataModule.from_arrays(x, x.sin().sum(1), options=options)
    return (DinnModule if data.model.dinn else ResidualModule)(data)


def train_module(module: ResidualModule) -> None:
    train(module, module.data.task.trainer, Monitor())


def convert_weights(module: ResidualModule, network: torch.nn.Module) -> dict:
    import jax.numpy as jnp
    import jax_rpcate

    if module.data.model.name == "rpcate":
        return jax_rpcate.from_torch(network)
    return {name: jnp.array(weight.numpy()) for name, weight in network.state_dict().items()}


def create_peer_arguments(module: ResidualModule, w: int = W, *, check: bool = True) -> tuple:
    """The arguments of `train_members`. `check` verifies the peer's loss and gradient."""
    import jax
    from jax_training import PeerConfig, compute_loss

    batch, recipe = next(module.data.iterate_batches()), module.recipe
    momentum = recipe.momentum if recipe.optimizer == "momentum" else None
    config = PeerConfig(module.data.model.name, w, recipe.steps, recipe.beta, momentum)
    x, y = jax.numpy.array(batch.x.movedim(-1, 1).numpy()), jax.numpy.array(batch.y.numpy())
    weights = convert_weights(module, module.network)
    if check:
        differentiate = jax.jit(jax.vmap(jax.value_and_grad(partial(compute_loss, config))))
        with jax.default_matmul_precision("highest"):
            losses, gradients = differentiate(weights, x, y)
        loss, gradient_network = module.loss(batch), copy.deepcopy(module.network)
        names, parameters = zip(*module.network.named_parameters(), strict=True)
        state = dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))
        gradient_network.load_state_dict(state)
        actual, expected = (
            np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
            for tree in (gradients, convert_weights(module, gradient_network))
        )
        np.testing.assert_allclose(losses.sum(), loss.detach(), rtol=1e-4)
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
    return config, weights, x, y, recipe.lr


def create_peer_job(arguments: tuple, rates: tuple[float, ...] = ()) -> Callable[[], object]:
    """The same training in JAX. Several learning `rates` are trained as one stack."""
    import jax
    from jax_training import train_members

    config, *arrays, lr = arguments
    run = partial(train_members, config)
    if rates:
        run, lr = jax.jit(jax.vmap(run, (None, None, None, 0))), jax.numpy.array(rates)
    return lambda: jax.block_until_ready(run(*arrays, lr))


def compare_step_times(
    jobs: list[dict],
    row_count: int,
    feature_count: int,
    peer_jobs: list[Callable[[], object]] | None = None,
    trial_count: int = 3,
) -> dict:
    """The least ms per member and step, over alternating trials after one that compiles."""
    modules = [create_module(row_count, feature_count, **job) for job in jobs]
    peer_jobs = peer_jobs or [create_peer_job(create_peer_arguments(x)) for x in modules]
    trials = []
    for _ in range(1 + trial_count):
        modules = [create_module(row_count, feature_count, **job) for job in jobs]
        seconds = sum(measure_seconds(partial(train_module, module)) for module in modules)
        trials.append((seconds, sum(map(measure_seconds, peer_jobs))))
    step_count = MEMBERS * sum(module.global_step for module in modules)
    hybridml_ms, jax_ms = np.min(trials[1:], axis=0) * 1e3 / step_count
    return {
        "model": modules[0].data.model.name,
        "jobs": len(jobs),
        "rows": row_count,
        "features": feature_count,
        "hybridml, ms": hybridml_ms,
        "JAX, ms": jax_ms,
        "speed against JAX": jax_ms / hybridml_ms,
    }
