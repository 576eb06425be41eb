"""Overlapping tests that spend their time waiting for a job's timeout."""

import functools
import inspect
import os
from concurrent.futures import ThreadPoolExecutor

from harness.jobs import run

AT_A_TIME = int(os.environ.get("TESTS_AT_A_TIME", 4))

_pool = ThreadPoolExecutor(AT_A_TIME)
_futures = {}


def overlapped(test):
    """Let ``test`` run on a thread, together with the overlapped tests that directly follow it in its file.

    Each is still selected and reported by itself. Such a test takes parameters but no fixtures, and this must be its
    innermost decorator. Under pytest-xdist, which overlaps tests by itself, it runs in the ordinary way.
    """

    @functools.wraps(test)
    def wrapper(request, **parameters):
        if "PYTEST_XDIST_WORKER" in os.environ or AT_A_TIME == 1:
            return test(**parameters)
        if request.node not in _futures:
            _submit_from(request.node)
        return _futures.pop(request.node).result()

    signature = inspect.signature(test)
    request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    wrapper.__signature__ = signature.replace(parameters=[request, *signature.parameters.values()])
    wrapper.overlapped = test
    return wrapper


def _submit_from(first):
    run(print, world=1)  # starts the process that ranks are forked from, before threads race to
    items = first.session.items
    for item in items[items.index(first) :]:
        if item.path != first.path or not hasattr(item.function, "overlapped"):
            break
        if not item.get_closest_marker("skip") and not any(mark.args[0] for mark in item.iter_markers("skipif")):
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            _futures[item] = _pool.submit(item.function.overlapped, **parameters)
