import collections
import logging
import os
import threading

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

pytest.register_assert_rewrite("harness")

from harness.jobs import until  # noqa: E402
from lightning_collguard.compat import flight_recorder  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[Phase.generate, Phase.shrink],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case of the tests that are marked `sampled`")


def pytest_collection_modifyitems(config, items):
    """Keep every n-th CPU case of a test marked ``sampled(n)``, and skip the GPU tests without a GPU."""
    cases, left_out = collections.Counter(), set()
    for item in items:
        marker = item.get_closest_marker("sampled")
        if marker and not item.get_closest_marker("gpu") and not (config.option.all_cases or config.option.keyword):
            if cases[item.function] % marker.args[0]:
                left_out.add(item)
            cases[item.function] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def no_leaks():
    """A test leaves none of the guard's threads, and no process group or setting."""
    environment = dict(os.environ)
    yield
    changed = {name for name in os.environ if os.environ[name] != environment.get(name)}
    for name in changed - environment.keys():
        del os.environ[name]
    changed.discard(flight_recorder.VARIABLE)
    assert not [name for name in changed if name.startswith(("COLLGUARD", "NCCL", "GLOO", "TORCH_"))]
    assert not torch.distributed.is_initialized()
    # Garbage collection can strike on such a thread, and an old loader's finalizer waits 5 s for each worker.
    until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("collguard")], 60)


@pytest.fixture(params=["fabric", "trainer"])
def api(request):
    return request.param
