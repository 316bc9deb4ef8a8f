import pytest


@pytest.fixture(autouse=True)
def hide_ziglang(monkeypatch):
    """Only the test of cross-compilation needs a second binary in each unit."""
    monkeypatch.setattr("hybridml.exporters.compilers.find_spec", lambda _name: None)
