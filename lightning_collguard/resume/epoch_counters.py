"""Recognises the attributes in which a loader, sampler or dataset counts epochs, and reads and sets them.

An object with a ``state_dict()`` needs none of this. But webdataset's ``detshuffle``, Hugging Face's streams and most
hand-written datasets shuffle by a count that no state holds, and a persistent worker has its own copy of it. A counter
that these rules miss is not restored, and ``checks`` then warns.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import re
from contextlib import suppress
from multiprocessing.sharedctypes import Synchronized
from types import CodeType
from typing import Any

import torch

from lightning_collguard.resume.attributes import FoundAttribute

_EPOCH_NAME = re.compile(r"_?(cur_|current_|shared_)?epoch(_idx|_index|_num|_count|_counter)?|_num_iter_calls")
"""The last name is how Fabric's wrapper counts epochs."""
_VAGUE_NAME = re.compile(r"epoch|iter|pass|round|cycle|calls|counter|seed")
_SHARED_INTEGERS = (Synchronized, ctypes.c_int, ctypes.c_long, ctypes.c_longlong)


def is_integer(member: FoundAttribute, *, shared: bool) -> bool:
    """Whether ``member`` is an attribute that holds an ``int``, or with ``shared`` one in shared memory."""
    return member.owner is not None and (type(member.value) is int or (shared and _is_shared(member.value)))


def counts_epochs(member: FoundAttribute) -> bool:
    """Whether an integer's name says that it is the epoch, or its owner's ``set_epoch`` assigns to it."""
    return _EPOCH_NAME.fullmatch(str(member.key)) is not None or _is_set_by_set_epoch(member)


def may_count_epochs(member: FoundAttribute) -> bool:
    """Whether ``member`` is an integer with a vaguer name, such as ``calls``."""
    return is_integer(member, shared=False) and _VAGUE_NAME.search(str(member.key)) is not None


def read(counter: Any) -> int | None:
    """Return a counter's value; ``None`` if something else has taken its place."""
    if type(counter) is int:
        return counter
    if not _is_shared(counter):
        return None
    return int(counter.item() if type(counter) is torch.Tensor else counter.value)


def write(member: FoundAttribute, value: int) -> None:
    counter = member.value
    if not _is_shared(counter):
        member.container[member.key] = value
    elif type(counter) is torch.Tensor:
        counter.fill_(value)
    else:
        counter.value = value


def call_set_epoch(member: FoundAttribute, epoch: object) -> None:
    """Move an epoch counter through its owner's ``set_epoch``, which may also shuffle or seed by it."""
    owner: Any = member.owner
    is_setters = _EPOCH_NAME.fullmatch(str(member.key)) and _is_set_by_set_epoch(member)
    if is_setters and type(epoch) is int and epoch >= 0 and epoch != read(member.value):
        with suppress(Exception):  # the counter is then set directly
            owner.set_epoch(epoch)


def _is_shared(value: object) -> bool:
    """Whether ``value`` is a tensor of one integer, as in Hugging Face's streams, or a ``multiprocessing.Value``."""
    if type(value) is torch.Tensor:
        return value.is_cpu and value.numel() == 1 and value.dtype in (torch.int32, torch.int64)
    return issubclass(type(value), _SHARED_INTEGERS)


def _is_set_by_set_epoch(member: FoundAttribute) -> bool:
    code = getattr(getattr(type(member.owner), "set_epoch", None), "__code__", None)
    return code is not None and member.key in _assigned_attributes(code)


@functools.lru_cache(maxsize=256)
def _assigned_attributes(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
