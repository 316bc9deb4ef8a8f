"""The array types of step functions, their vector operations, and ring buffers.

A ring buffer `name` consists of the state's array `name_ring`, which holds its first slot and its
length, and of the other arrays `name_*`, whose first axis is its slots.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

# The annotation is the type of an item in C.
Floats = Annotated[NDArray[np.float64], "const double"]
Integers = Annotated[NDArray[np.int64], "const int"]
MutableFloats = Annotated[NDArray[np.float64], "double"]
MutableIntegers = Annotated[NDArray[np.int64], "int"]

FIRST_SLOT, LENGTH = range(2)


def clip_value(value: float, low: float, high: float) -> float:
    """A NaN value stays NaN."""
    return low if value < low else high if value > high else value


def compute_dot(x: Floats, y: Floats, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += x[i] * y[i]
    return total


def add_scaled(target: MutableFloats, factor: float, source: Floats, size: int) -> None:
    for i in range(size):
        target[i] += factor * source[i]


def add_rows(target: MutableFloats, factors: Floats, matrix: Floats, count: int, size: int) -> None:
    """Add the first `count` rows of a flat matrix, each times its factor."""
    for block in range(count // 5):  # each pass over `target` takes five rows
        f, rows = factors[5 * block :], matrix[5 * block * size :]
        f0, f1, f2, f3, f4 = f[0], f[1], f[2], f[3], f[4]
        r1, r2, r3, r4 = rows[size:], rows[2 * size :], rows[3 * size :], rows[4 * size :]
        for i in range(size):
            target[i] = target[i] + f0 * rows[i] + f1 * r1[i] + f2 * r2[i] + f3 * r3[i] + f4 * r4[i]
    for k in range(count - count % 5, count):
        add_scaled(target, factors[k], matrix[k * size :], size)


def copy_values(target: MutableFloats, source: Floats, size: int) -> None:
    for i in range(size):
        target[i] = source[i]


def get_slot(ring: Integers, capacity: int, index: int) -> int:
    """The slot of the ring buffer's item `index`, counted from the oldest."""
    slot = ring[FIRST_SLOT] + index
    return slot - capacity if slot >= capacity else slot


def drop_oldest(ring: MutableIntegers, capacity: int) -> None:
    ring[FIRST_SLOT] = get_slot(ring, capacity, 1)
    ring[LENGTH] -= 1


def append_slot(ring: MutableIntegers, capacity: int) -> int:
    """The slot for a new item, which replaces the oldest if the ring buffer is full."""
    if ring[LENGTH] == capacity:
        drop_oldest(ring, capacity)
    ring[LENGTH] += 1
    return get_slot(ring, capacity, ring[LENGTH] - 1)


def grow_full_rings(state: dict[str, np.ndarray]) -> None:
    """Double the capacity of each full ring buffer. The exported C has fixed capacities instead."""
    for name in [name for name in state if name.endswith("_ring")]:
        ring = state[name]
        keys = [key for key in state if key != name and key.startswith(name.removesuffix("ring"))]
        if ring[LENGTH] == len(state[keys[0]]):
            for key in keys:
                items = np.roll(state[key], -ring[FIRST_SLOT], axis=0)
                state[key] = np.concatenate([items, np.zeros_like(items)])
            ring[FIRST_SLOT] = 0
