"""Spreads work over threads, wherever a save may be called.

`ThreadPoolExecutor` will not do. It refuses work once the main thread has ended, as in `atexit`,
and a signal handler that interrupts it deadlocks on its locks.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(function: Callable[[T], R], items: Iterable[T], helpers: int) -> list[R]:
    """`function` of each item. Helpers begin while this thread makes them, and it joins in."""
    waiting: SimpleQueue[tuple[int, T] | None] = SimpleQueue()
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def work() -> None:
        while (job := waiting.get()) is not None and not failures:
            try:
                results[job[0]] = function(job[1])
            except Exception as error:
                failures.append(error)
        waiting.put(None)  # for the next thread

    threads = [threading.Thread(target=work, daemon=True) for _ in range(helpers)]
    try:
        with contextlib.suppress(RuntimeError):  # Python starts no thread as it shuts down
            for thread in threads:
                thread.start()
        for job in enumerate(items):
            waiting.put(job)
        waiting.put(None)
        work()
    except BaseException as error:
        failures.append(error)
        waiting.put(None)
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(results))]
