"""The processes that fedshot starts: how many there can be, and what each does first."""

import multiprocessing
import os
import signal
import sys
import threading

MOST_ON_WINDOWS = 61  # it waits on at most 64 handles at once, and Python needs three of them


def possible_processes(wanted: int) -> int:
    return min(wanted, MOST_ON_WINDOWS) if sys.platform == "win32" else wanted


def follow_parent() -> None:
    """Leave Ctrl-C to the parent, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
