"""Which threads could call a collective, and which are saving."""

import threading
from concurrent.futures import ThreadPoolExecutor

from harness.jobs import until
from lightning_collguard.guarding.probes.other_threads import program_threads


def test_a_pools_worker_counts_only_while_it_has_work():
    done, before = threading.Event(), program_threads().keys()

    def save_checkpoint():
        done.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(save_checkpoint)
        try:
            until(
                lambda: [view.is_saving for key, view in program_threads().items() if key not in before] == [True], 10
            )
        finally:
            done.set()
        until(lambda: program_threads().keys() <= before, 10)


def test_a_timer_that_has_yet_to_fire_counts():
    timer = threading.Timer(1000, print)
    timer.start()
    try:
        assert not program_threads()[timer.ident].is_saving
    finally:
        timer.cancel()
