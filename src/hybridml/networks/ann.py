"""The network of the DINN poster. `dinn` and `ann` differ only in their loss."""

from torch import Tensor

from hybridml.networks.members import Dense, Members


class ANN(Members):
    """Z = W₂·tanh(W₁·x + b₁) + b₂."""

    tag = "ANN"
    recordable = True

    def __init__(self, *, members: int, features: int, width: int, gain: float = 1.0) -> None:
        super().__init__()
        self.hidden = Dense(members, features, (width, "tanh"), gain=gain)
        self.output = Dense(members, width, (1, "identity"), gain=0.1)

    def forward(self, x: Tensor) -> Tensor:
        """(members, features, rows) → (members, rows)."""
        return self.output(self.hidden(x)).squeeze(1)
