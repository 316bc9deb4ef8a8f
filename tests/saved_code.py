"""The user's own code that some of the saved models in saved/ need."""

from torch import nn


def line(a):
    return 2 * a + 5


def of_frame(frame):
    return 2 * frame["a"] + 5


class Small(nn.Sequential):
    def __init__(self, features, width):
        super().__init__(nn.Linear(features, width), nn.GELU(), nn.Linear(width, 1))
