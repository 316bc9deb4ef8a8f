"""A radial basis function network."""

import torch
from torch import Tensor, nn

from hybridml.kernels.compiled import Kind
from hybridml.kernels.symbols import Symbol
from hybridml.networks.layers import LinearLayer
from hybridml.networks.members import Members


class RBFNN(Members):
    """A linear output on φ(j) = exp(−‖x − c(j)‖² / 2s(j)²)."""

    tag = "RBFNN"
    recordable = True

    def __init__(self, *, members: int, features: int, centres: int, ridge: float = 1e-2) -> None:
        super().__init__()
        self.ridge = ridge
        self.centres = nn.Parameter(torch.randn(members, centres, features))
        self.log_widths = nn.Parameter(torch.zeros(members, centres, 1))
        self.output = LinearLayer(members, centres, 1)

    def forward(self, x: Tensor) -> Tensor:
        """(members, features, rows) → (members, rows)."""
        return self.output(compute_basis(x, self.centres, self.log_widths)).squeeze(1)

    @torch.no_grad()
    def initialize_member(self, member: int, x: Tensor, y: Tensor) -> None:
        """Centres from k-means, widths from nearest centres, the output by ridge regression."""
        from sklearn.cluster import KMeans  # slow to import, and prediction does not need it

        centres, log_widths = self.centres[member], self.log_widths[member]
        count = min(len(centres), len(x.unique(dim=0)))
        clusters = KMeans(count, n_init=1, random_state=int(torch.randint(2**31, ()))).fit(x)
        centres[:count] = torch.from_numpy(clusters.cluster_centers_)
        nearest = torch.cdist(centres, centres).sort().values[:, 1:4]
        log_widths[:, 0] = nearest.mean(1).nan_to_num(1).clamp(min=0.05).log()
        basis = compute_basis(x.T[None], centres[None], log_widths[None])[0].double()
        gram = basis @ basis.T + self.ridge * torch.eye(len(centres))
        weight, bias = self.output.parameters()
        weight[member, 0] = torch.linalg.solve(gram, basis @ (y - y.mean()).double())
        bias[member] = y.mean()


def compute_basis(x: Tensor, centres: Tensor, log_widths: Tensor) -> Tensor:
    """φ: (members, features, rows) → (members, centres, rows)."""
    if isinstance(x, Symbol):
        start = x.tape.register_weights(centres, log_widths)
        return x.record(Kind.GAUSSIANS, channels=centres.shape[1], weights=start)
    squared_distances = (x[:, None] - centres[..., None]).square().sum(2)
    # The lower bound keeps the values of distant rows out of the slow denormal range.
    return torch.exp((squared_distances * (-0.5 * torch.exp(-2 * log_widths))).clamp(min=-30))
