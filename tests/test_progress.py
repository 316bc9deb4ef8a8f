import io
import sys
import threading

import pytest

from hybridml import progress


class Terminal(io.StringIO):
    def __init__(self, expected):
        super().__init__()
        self.expected, self.is_shown = expected, threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if self.expected in text:
            self.is_shown.set()
        return super().write(text)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "fitting: 00:0"), ({"get_count": lambda: 3, "total": 4}, "3/4")],
)
def test_a_blocked_step_shows_its_progress_on_a_terminal(monkeypatch, options, expected):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.01)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal(expected))
    with progress.show_progress("fitting", **options):
        assert terminal.is_shown.wait(timeout=30)


def test_nothing_is_written_to_a_pipe_or_when_disabled(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    for stream, is_enabled in ((io.StringIO(), True), (Terminal(""), False)):
        monkeypatch.setattr(sys, "stderr", stream)
        with progress.show_progress("fitting", is_enabled):
            pass
        assert not stream.getvalue()
