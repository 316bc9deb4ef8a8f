import pytest
import torch

from hybridml.networks.rpcate import RPCATE
from hybridml.networks.time_windows import TimeWindows


@pytest.mark.parametrize(("w", "recurrent"), [(4, True), (None, True), (4, False)])
def test_a_row_gets_what_rpcate_gives_the_last_row_of_its_window(w, recurrent):
    torch.manual_seed(0)
    network = RPCATE(members=2, features=3, w=w, N=2, width=8, recurrent=recurrent, gain=3.0)
    past, constant = torch.randn(2, 4, 2, 5), torch.randn(2, 1, 5)
    actual = TimeWindows(network, steps=4, lagged_count=2)(
        torch.cat([past.flatten(1, 2), constant], 1)
    )
    for row in range(5):
        sequence = torch.cat([past[..., row].mT, constant[..., row, None].expand(-1, -1, 4)], 1)
        torch.testing.assert_close(actual[:, row], network(sequence)[:, -1])
