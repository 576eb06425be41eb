"""Large logs are scanned in bounded memory, and no error is lost in a flood or between chunks."""

import tracemalloc

from harness.logs import EXPECTED, LOGS, explain, gist
from lightning_collguard.tools.explain import reading, scanning
from lightning_collguard.tools.explain.events import ScanResult


def test_an_error_is_found_after_a_flood_of_many_chunks():
    flood = "".join(f"[rank{n % 3}]: request {n} failed with a timeout error, retrying\n" for n in range(400_000))
    assert gist(explain(flood + (LOGS / "raised.log").read_text())) == EXPECTED["raised"]


def test_a_line_that_differs_from_a_flood_only_in_its_digits_is_found():
    flood = "".join(f"worker {n} ended, exitcode: -{n % 5 + 1}\n" for n in range(10_000))
    assert explain(flood + "worker 7777 ended, exitcode: -9\n" + flood)["kind"] == "killed"


def test_an_error_is_found_wherever_a_chunk_ends():
    log = (LOGS / "raised.log").read_bytes()
    at = log.index(b"ValueError: bad batch")
    for shift in (-3005, -2995, -8, 0, 8, 2995, 3005):
        lines = (reading.CHUNK - at + shift) // 2
        found = explain(b".\n" * lines + log + b".\n" * reading.CHUNK)
        assert gist(found) == EXPECTED["raised"] and found["first_error"]["line"] == lines + log.count(b"\n", 0, at) + 1
        assert found["first_error"]["frame"].endswith("in raises")


def test_memory_is_bounded():
    tracemalloc.start()
    words = [b"Error "] * 3 + [b"Error".ljust(60_000, b".")] * 17  # tracing makes each find slow
    scanning.Scanner(ScanResult(), "-").scan(word * (reading.CHUNK // len(word)) for word in words)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * reading.CHUNK
