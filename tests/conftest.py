"""torch is imported only inside functions here, because the process that directs pytest's workers has no use for it."""

import collections
import gc
import logging
import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, Phase, settings

pytest.register_assert_rewrite("harness")

settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[Phase.generate, Phase.shrink],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case of the tests that are marked `sampled`")
    parser.addoption("--quick", action="store_true", help="run every second of their usual cases, or n-th if marked so")


def pytest_configure(config):
    """Let all workers share one zygote, which lives as long as this process."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, as would ours
    if not hasattr(config, "workerinput"):
        folder = tempfile.mkdtemp(prefix="zygote-")
        os.environ.update(ZYGOTE_FOLDER=folder, ZYGOTE_OWNER=str(os.getpid()))
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Import everything with the garbage collector off, and keep it from walking all of that later."""
    if session.config.pluginmanager.has_plugin("dsession"):  # the workers collect
        return (yield)
    gc.disable()
    try:
        import lightning  # noqa: F401  (it sets its loggers' levels)
        import torch

        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        torch.set_num_threads(1)
        return (yield)
    finally:
        gc.enable()
        from harness import economy

        economy.prepare()


def covering(cases):
    """Return few of a test's cases, among which each value of each parameter occurs."""
    values = {case: [(name, id(value)) for name, value in case.callspec.params.items()] for case in cases}
    missing = {value for each in values.values() for value in each}
    used, chosen = collections.Counter(), []
    while missing:
        best = max(cases, key=lambda case: (len(missing & {*values[case]}), -sum(map(used.__getitem__, values[case]))))
        missing -= {*values[best]}
        used.update(values[best])
        chosen.append(best)
    return chosen


def pytest_collection_modifyitems(config, items):
    """Thin out the CPU cases of the tests that are marked ``sampled``, and skip the GPU tests without a GPU."""
    import torch

    by_test = collections.defaultdict(list)
    for item in items:
        is_sampled = item.get_closest_marker("sampled") and not item.get_closest_marker("gpu")
        if is_sampled and not (config.option.all_cases or config.option.keyword):
            by_test[item.function].append(item)
    left_out = set()
    for cases in by_test.values():
        (every,) = cases[0].get_closest_marker("sampled").args or (2,)
        left_out |= set(cases) - set(covering(cases)[:: every if config.option.quick else 1])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def no_leaks():
    """A test leaves none of the guard's threads, and no process group or setting."""
    import torch

    from harness.jobs import until_guard_threads_end
    from lightning_collguard._internals.compat import flight_recorder

    environment = dict(os.environ)
    yield
    changed = {name for name in os.environ if os.environ[name] != environment.get(name)}
    for name in changed - environment.keys():
        del os.environ[name]
    changed.discard(flight_recorder.VARIABLE)
    assert not [name for name in changed if name.startswith(("COLLGUARD", "NCCL", "GLOO", "TORCH_"))]
    assert not torch.distributed.is_initialized()
    until_guard_threads_end()


@pytest.fixture(params=["fabric", "trainer"])
def api(request):
    return request.param


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
