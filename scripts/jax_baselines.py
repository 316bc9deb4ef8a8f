"""The baseline networks in JAX, as peers in the speed benchmark. They are not part of the package.

Each function is one member: its weights by their PyTorch names, and x with the rows first.
As in the package, steps that the output does not depend on are not computed.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import relu, sigmoid, silu, softmax

HEADS, KERNEL, DINN_LAMBDA = 2, 3, 1.0  # the defaults in conf/model/


def apply_linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"][:, 0]


def apply_layer_norm(weights, name, x):
    normalized = jax.nn.standardize(x, epsilon=1e-5)
    return normalized * weights[f"{name}.weight"][:, 0] + weights[f"{name}.bias"][:, 0]


def apply_recurrent_head(weights, h):
    h = silu(apply_linear(weights, "head.2", silu(apply_linear(weights, "head.0", h))))
    return apply_linear(weights, "head.4", h)[:, 0]


def run_lstm(weights, windows):
    weight, bias = (
        jnp.concatenate([weights[f"cell.gates.{name}"], weights[f"cell.candidate.{name}"]])
        for name in ("weight", "bias")
    )

    def run_step(state, x):
        h, c = state
        i, f, o, g = jnp.split(jnp.concatenate([x, h], 1) @ weight.T + bias[:, 0], 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        return (sigmoid(o) * jnp.tanh(c), c), None

    zeros = jnp.zeros((len(windows), len(weight) // 4))
    (h, _), _ = lax.scan(run_step, (zeros, zeros), windows.swapaxes(0, 1))
    return apply_recurrent_head(weights, h)


def run_gru(weights, windows):
    def run_step(h, x):
        gates = sigmoid(apply_linear(weights, "cell.gates", jnp.concatenate([x, h], 1)))
        r, z = jnp.split(gates, 2, 1)
        from_state = apply_linear(weights, "cell.from_state", h)
        candidate = jnp.tanh(apply_linear(weights, "cell.from_input", x) + r * from_state)
        return candidate + z * (h - candidate), None

    zeros = jnp.zeros((len(windows), len(weights["cell.from_state.weight"])))
    return apply_recurrent_head(weights, lax.scan(run_step, zeros, windows.swapaxes(0, 1))[0])


def run_transformer(weights, windows):
    """With N=1."""
    h = apply_linear(weights, "embed", windows) + weights["positions"][..., 0]
    layer = {name.removeprefix("layers.0."): weight for name, weight in weights.items()}
    normalized = apply_layer_norm(layer, "norm", h)
    query, key, value = (
        x.reshape(*x.shape[:2], HEADS, -1)
        for x in (
            apply_linear(layer, "query", normalized[:, -1:]),
            *jnp.split(apply_linear(layer, "key_value", normalized), 2, -1),
        )
    )
    attention = softmax((query * key).sum(-1, keepdims=True) / query.shape[-1] ** 0.5, 1)
    h = h[:, -1] + apply_linear(layer, "merge", (attention * value).sum(1).reshape(len(h), -1))
    hidden = apply_linear(layer, "feed_forward.1", apply_layer_norm(layer, "feed_forward.0", h))
    h = h + apply_linear(layer, "feed_forward.2", relu(hidden))
    return apply_linear(weights, "head", h)[:, 0]


def apply_convolution(weights, name, h, first_step, stride):
    direction, step_count = weights[f"{name}.direction"], h.shape[1]
    weight = direction * weights[f"{name}.length"] / jnp.linalg.norm(direction, axis=1)[:, None]
    padded = jnp.pad(h, ((0, 0), (KERNEL - 1, 0), (0, 0)))
    taps = [
        lax.slice_in_dim(padded, first_step + tap, step_count + tap, stride, 1)
        for tap in range(KERNEL)
    ]
    return relu(jnp.concatenate(taps, -1) @ weight.T + weights[f"{name}.bias"][:, 0])


def run_tcn(weights, h):
    """With three levels."""
    for level in range(3):
        name, is_last = f"levels.{level}", level == 2
        h = h[:, 1 - 2 * KERNEL :] if is_last else h
        first_step = h.shape[1] - 1 if is_last else (h.shape[1] - 1) % 2
        hidden = apply_convolution(weights, f"{name}.convolutions.0", h, 0, 1)
        hidden = apply_convolution(weights, f"{name}.convolutions.2", hidden, first_step, 2)
        h = lax.slice_in_dim(h, first_step, None, 2, 1)
        if f"{name}.shortcut.weight" in weights:
            h = apply_linear(weights, f"{name}.shortcut", h)
        h = relu(hidden + h)
    return apply_linear(weights, "head", h[:, -1])[:, 0]


def run_ann(weights, x):
    hidden, output = weights["hidden.packed"], weights["output.packed"]
    width = len(output) - 1
    return (
        jnp.tanh(x @ hidden[:-width].reshape(width, -1).T + hidden[-width:]) @ output[:-1]
        + output[-1]
    )


def compute_correlations(x, z):
    x, z = x - x.mean(0), z - z.mean()
    return z @ x / (jnp.linalg.norm(x, axis=0) * jnp.linalg.norm(z))


def compute_dinn_loss(weights, x, y):
    z = run_ann(weights, x)
    gaps = compute_correlations(x, y) - compute_correlations(x, z)
    return (DINN_LAMBDA * ((z - y) ** 2).sum() + (gaps**2).sum()) / len(y) / (1 + DINN_LAMBDA)


WINDOW_NETWORKS = {"lstm": run_lstm, "gru": run_gru, "transformer": run_transformer, "tcn": run_tcn}
