"""Model properties that exports, `derivatives` and `auto` check instead of a model's class."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Capabilities:
    """The properties of a learner, or of the predictor that it fits."""

    differentiable: bool = True  # it has a useful derivative almost everywhere
    smooth: bool = False  # its derivative is continuous, as a Newton solver needs
    monotonic: bool = False  # it supports monotonicity constraints
    printable: bool = False  # it can be written out as a formula

    def __and__(self, other: "Capabilities") -> "Capabilities":
        """The capabilities that both operands have."""
        return Capabilities(*(a and b for a, b in zip(astuple(self), astuple(other), strict=True)))


ALL_CAPABILITIES = Capabilities(differentiable=True, smooth=True, monotonic=True, printable=True)
