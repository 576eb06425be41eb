"""Which file I/O is progress. The test's own thread does the I/O, between the probe's looks."""

import os
import sys
import threading

import pytest

from lightning_collguard.guarding.probes import open_files, other_threads
from lightning_collguard.guarding.probes.file_io import FileAccounts, IoProbe, Traffic
from lightning_collguard.guarding.probes.open_files import FileUse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MB = 2**20


def looks(action, checkpoint=None, count=12):
    """Return whether the probe saw progress after each of ``count`` calls of ``action(index)``."""
    open_files.listen_for_opens()
    probe, found = IoProbe(), []
    thread = other_threads.ThreadView(threading.get_ident(), threading.get_native_id(), sys._getframe())
    for index in range(count):
        action(index)
        found.append(probe.advanced([thread], checkpoint))
    return found


def test_a_file_that_grows_is_progress(tmp_path):
    with open(tmp_path / "data", "wb", buffering=0) as file:
        assert all(looks(lambda _: file.write(bytes(MB)))[3:])


def test_many_files_that_are_open_only_for_a_moment_are_progress(tmp_path):
    assert all(looks(lambda index: (tmp_path / str(index)).write_bytes(bytes(MB)))[2:])
    assert all(looks(lambda index: (tmp_path / str(index)).read_bytes())[2:])


@pytest.mark.parametrize("in_save", [False, True])
@pytest.mark.parametrize("how", ["read", "write", "replace", "seek"])
def test_one_file_over_and_over_is_not(how, in_save, tmp_path):
    path = tmp_path / "data"
    path.write_bytes(bytes(MB))

    def replace(index):
        (tmp_path / f"tmp{index}").write_bytes(bytes(MB))
        os.replace(tmp_path / f"tmp{index}", path)

    with open(path, "r+b", buffering=0) as file:
        action = {
            "read": lambda _: path.read_bytes(),
            "write": lambda _: path.write_bytes(bytes(MB)),
            "replace": replace,
            "seek": lambda index: (file.seek(index % 2 * MB // 2), file.write(bytes(MB // 2))),
        }[how]
        assert not any(looks(action, str(path) if in_save else None)[7:])


def test_log_lines_are_not_progress(tmp_path):
    with open(tmp_path / "notes.txt", "w", buffering=1) as file:
        assert not any(looks(lambda _: [print("x" * 100, file=file) for _ in range(5000)]))


def test_another_threads_writing_is_progress_only_if_it_is_the_checkpoint(tmp_path):
    def on_a_thread(file):
        writer = threading.Thread(target=file.write, args=[bytes(MB)])
        writer.start()
        writer.join()

    for name, counts in (("model.ckpt.part", True), ("events", False)):
        with open(tmp_path / name, "wb", buffering=0) as file:
            assert looks(lambda _: on_a_thread(file), str(tmp_path / "model.ckpt"))[3:] == [counts] * 9


def test_a_slowly_growing_file_does_not_vouch_for_a_loop():
    accounts, looped = FileAccounts(), FileUse("/looped", True, MB, MB)
    for look in range(10):
        metrics = FileUse("/metrics", True, 1000 * MB + 100 * look, 1000 * MB + 100 * look)
        found = accounts.new_bytes(Traffic(written=10 * MB), [metrics], [looped], None)
    assert found == {} and accounts.repeating
