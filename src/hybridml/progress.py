"""Shows on a terminal that a long step is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from tqdm import tqdm

DELAY_SECONDS = 2.0  # a shorter step shows nothing
REFRESH_SECONDS = 0.5


@contextmanager
def show_progress(
    label: str,
    is_enabled: bool = True,
    *,
    get_count: Callable[[], int] | None = None,
    total: int | None = None,
    unit: str = "",
) -> Iterator[None]:
    """Show the elapsed time, and with `get_count` the finished `unit`s, which a thread polls."""
    stop_event = Event()
    bar = tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        bar_format=None if get_count else "{desc}: {elapsed}",
        delay=DELAY_SECONDS,
        miniters=0,
        leave=False,
        disable=None if is_enabled else True,  # None hides it unless on a terminal
    )

    def refresh_bar() -> None:
        while not bar.disable and not stop_event.wait(REFRESH_SECONDS):
            bar.update(get_count() - bar.n if get_count else 0)

    thread = Thread(target=refresh_bar, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        bar.close()
