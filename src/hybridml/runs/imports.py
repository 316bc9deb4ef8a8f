"""Imports large libraries without garbage collection overhead."""

import gc
import sys
from importlib import import_module


def import_without_gc(name: str) -> None:
    """Import the module `name` with the garbage collector disabled, then freeze its objects.

    torch and Lightning create about a million objects that live as long as the process. Freezing
    excludes them from all later collections, including the one at exit.
    """
    if name in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import_module(name)
        gc.freeze()
    finally:
        gc.enable()
