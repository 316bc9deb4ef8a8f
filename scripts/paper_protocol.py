"""The RP-CATE paper's own protocol, for comparison only.

Single networks train on unscaled inputs and residuals, with MSE and 3000 full-batch Adam steps.
The test rows then pass through as a separate sorted sequence, so each prediction depends on which
other rows are being tested. That is why the product does not offer it.
"""

import torch
from common import Overrides, load_split

from hybridml.data.dataset import Dataset
from hybridml.data.features import to_numeric_tensors
from hybridml.estimation.threads import limit_threads
from hybridml.evaluation.metrics import Scores, compute_scores
from hybridml.model.predictors import build_windows
from hybridml.networks.blueprint import NetworkSpec

STEPS = 3000


def run_paper_protocol(job: Overrides) -> list[Scores]:
    """The test scores of `members` networks, each from its own initialisation."""
    training, test, settings = load_split(job)
    model, members = settings.model, settings.members

    def as_sequence(rows: Dataset) -> tuple[torch.Tensor, ...]:
        rows = rows.select_rows(rows.frame["Tbr"].to_numpy().argsort(kind="stable"))
        values = to_numeric_tensors(rows.frame)
        table = torch.stack(
            [formula(values) for formula in rows.selection.formulas.values()]
        ).float()
        x = table.expand(members, -1, -1).contiguous()
        if model.window:
            x = build_windows(x, torch.arange(len(rows)).expand(members, -1), x, model.window)
        return x, table.T, torch.tensor(rows.truth), rows.mechanism(values)

    x, table, truth, mechanism = as_sequence(training)
    y = (truth - mechanism).float()
    arguments = dict(model.network)
    arguments.pop("spread", None)  # RP-CATE's initialisation from the data is not the paper's
    name = arguments.pop("_target_").rpartition(".")[2]
    with limit_threads(1):
        torch.manual_seed(settings.seed)
        network = NetworkSpec(name, arguments, members, table.shape[1]).build()
        for member in range(members):
            network.initialize_member(member, table, y)
        optimizer = torch.optim.Adam(network.parameters(), settings.lr, fused=True)
        for _ in range(STEPS):
            optimizer.zero_grad()
            (network(x) - y).square().mean(1).sum().backward()
            optimizer.step()
        x, _, truth, mechanism = as_sequence(test)
        return [
            compute_scores(mechanism + correction, truth, mechanism)
            for correction in network.eval()(x).detach()
        ]
