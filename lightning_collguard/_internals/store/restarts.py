"""Removes the keys that one attempt leaves in torchrun's store, and that would break the next attempt.

One kind is the backends' addresses, which the restarted ranks would dial. The other is the flag that NCCL's watchdog
sets on an error. A restarted rank that sees it blames a timeout, and torch ends that healthy rank 8 minutes later.
"""

from __future__ import annotations

import functools
import os
import re
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_collguard._internals.compat import launchers, process_groups
from lightning_collguard._internals.store.client import Store
from lightning_collguard._internals.utils.log import log
from lightning_collguard._internals.utils.threads import run_with_timeout

NCCL_ERROR_FLAG = "exception_dump"

_ADDRESS_KEY = re.compile(r"default_pg/+\w+//(cpu|cuda)//")
_WARNING = "cannot prepare torchrun's store for a restart"
# In seconds.
_AT_START = 3.0
_AT_EXIT = 0.5


def clear_addresses(store: Store | dist.Store) -> None:
    """Delete the backends' addresses, once the job is sure to end. This blocks if the store's host has stopped."""
    if launchers.agent_holds_store():
        with suppress(AttributeError, RuntimeError):  # older releases cannot list keys
            base: Any = process_groups.base_store(store)  # type: ignore[arg-type]
            for name in filter(_ADDRESS_KEY.match, base.list_keys()):
                base.delete_key(name)


def clear_error_at_exit() -> None:
    """Delete NCCL's flag. Call it as a rank's last act: its watchdog sets the flag when another rank exits."""

    def delete() -> None:
        with suppress(RuntimeError):
            process_groups.base_store(process_groups.default_store()).delete_key(NCCL_ERROR_FLAG)

    if launchers.may_restart_on_same_store() and process_groups.initialized():
        run_with_timeout(_WARNING, delete, _AT_EXIT)


@functools.cache
def clear_error_at_start() -> None:
    """Delete NCCL's flag, once in each process. Call it as early as possible: a process group looks for the flag."""
    is_late = process_groups.initialized()

    def delete() -> bool:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=_AT_START), wait_for_workers=False)
        return store.delete_key(NCCL_ERROR_FLAG)

    if launchers.may_restart_on_same_store() and run_with_timeout(_WARNING, delete, _AT_START) and is_late:
        log(
            "warning: an earlier attempt's NCCL error was still in torchrun's store when the ranks met. If torch has "
            'printed "Observed flight recorder dump signal", it will end this attempt in about 8 minutes. To prevent '
            "that, pass the strategy to guard()."
        )
