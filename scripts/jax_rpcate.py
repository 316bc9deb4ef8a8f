"""RP-CATE in JAX, as a peer in the speed benchmark. It is not part of the package."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.nn import relu, sigmoid, softmax


def from_torch(network) -> dict:
    """The members' weights as a tree of (members, ...) arrays."""
    from hybridml.kernels.dense import (
        unpack_weights,
    )  # imports torch, which a timed process must not

    def convert_layers(dense):
        pairs = unpack_weights(dense.packed.detach(), dense.layers)
        return [
            (jnp.array(weight.mT.numpy()), jnp.array(bias[..., 0].numpy()))
            for weight, bias in pairs
        ]

    blocks = [
        {
            "U": convert_layers(block.rp.U),
            "W": jnp.array(block.rp.W.detach().numpy()),
            "mlp": convert_layers(block.rp.mlp),
            "ffn1": convert_layers(block.attention.ffn1),
            "ffn2": convert_layers(block.attention.ffn2),
            "ffn3": convert_layers(block.ffn3),
        }
        for block in network.blocks
    ]
    return {"blocks": blocks, "prediction": convert_layers(network.prediction)}


def apply_layers(layers, x, hidden, last):
    for index, (weight, bias) in enumerate(layers, start=1):
        x = (last if index == len(layers) else hidden)(x @ weight + bias)
    return x


def identity(x):
    return x


def run_scan_step(W, h, drive):
    h = sigmoid(drive + h @ W)
    return h, h


def pool_cyclic_windows(y, w):
    """Max and mean by doubling. It is the fastest of three forms tried."""
    largest, total, size, covered, mean = y, y, 1, 0, 0
    while size <= w:
        if w & size:
            mean, covered = mean + jnp.roll(total, -covered, 0) / w, covered + size
        if 2 * size > w:
            return jnp.maximum(largest, jnp.roll(largest, size - w, 0)), mean
        largest = jnp.maximum(largest, jnp.roll(largest, -size, 0))
        total, size = total + jnp.roll(total, -size, 0), 2 * size
    raise ValueError(w)


def run_rpcate(weights, psd, w):
    """One member: (rows, n) → (rows,)."""
    y = jnp.zeros_like(psd)
    for block in weights["blocks"]:
        drive = apply_layers(block["U"], y + psd, identity, identity)
        _, h = lax.scan(partial(run_scan_step, block["W"]), jnp.zeros(drive.shape[1]), drive)
        y = apply_layers(block["mlp"], h, sigmoid, sigmoid)
        largest, mean = pool_cyclic_windows(y, w)
        scores = apply_layers(block["ffn1"], largest, relu, identity) + apply_layers(
            block["ffn2"], mean, relu, identity
        )
        y = apply_layers(block["ffn3"], y * softmax(sigmoid(scores)), sigmoid, sigmoid)
    return apply_layers(weights["prediction"], y, identity, identity)[:, 0]
