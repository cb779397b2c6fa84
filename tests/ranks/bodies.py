"""Runs the body of a test on every rank of the `pool` fixture."""

import functools
import inspect
import pkgutil


def on_ranks(body):
    """Make a test of `body(backend, ...)`, whose other arguments must be picklable.

    It runs on two ranks of cpu and of Horovod. Imported into a module of tests/xla, it runs on
    two of XLA's.
    """

    @functools.wraps(body)
    def test(pool, **arguments):
        pool.run(_run_body, f"{body.__module__}:{body.__name__}", arguments)

    backend, *others = inspect.signature(body).parameters.values()
    test.__signature__ = inspect.Signature([backend.replace(name="pool"), *others])
    return test


def _run_body(backend, name, arguments):
    inspect.unwrap(pkgutil.resolve_name(name))(backend, **arguments)
