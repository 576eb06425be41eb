"""Decides what an error means in the end of an epoch that has run no batch since the resume.

After a checkpoint from an epoch's last batch, Lightning alone skips that epoch's end. An exact resume runs it, since it
steps schedulers and saves checkpoints. But a list in which a hook collects the epoch's outputs is then empty, and
reducing it raises. That must not end a job that would have resumed without ``ExactResume``. Any other error must.
"""

from __future__ import annotations

import re
import traceback
from statistics import StatisticsError

_EMPTY_INPUT = re.compile(
    "|".join(
        [
            # Python
            r"(list|tuple|deque) index out of range",
            r"pop from (an )?empty",
            r"(is|of|from) (an )?empty (sequence|iterable)",
            r"iterable argument is empty",
            r"not enough values to unpack \(expected [^,]*, got 0\)",
            # torch and NumPy
            r"non-empty (TensorList|list of Tensors)",
            r"input\.numel\(\) == 0",
            r"need at least one array",
            r"zero-size array",
            r"out of bounds for (axis|dimension) \d+ with size 0",
            # torchmetrics, pandas and scikit-learn
            r"No (samples|objects) to concatenate",
            r"array with 0 sample",
        ]
    )
)
_MISSING_METRIC = re.compile(r"conditioned on metric .* which is not available|could not find the monitored key")
"""What ``EarlyStopping``, a plateau scheduler and ``ModelCheckpoint`` raise for a metric that no batch has logged."""


def comes_from_no_batches(error: Exception, *, saves_checkpoints: bool) -> bool:
    """Whether ``error`` is one that the lack of batches explains.

    Args:
        error: What a part of the epoch's end raised.
        saves_checkpoints: That part is a checkpoint callback. Only a missing metric excuses it, never a failed save.
    """
    if _MISSING_METRIC.search(str(error)):
        return True
    if saves_checkpoints:
        return False
    if isinstance(error, ZeroDivisionError | StatisticsError):
        return True
    could_be = isinstance(error, IndexError | ValueError | TypeError | RuntimeError)
    return could_be and _EMPTY_INPUT.search(str(error)) is not None


def describe(hook: str, error: Exception) -> str:
    """Return the cause for the warning about an error that was let pass, with the line that raised it."""
    message = str(error).partition("\n")[0][:200]
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    return (
        f"the checkpoint is from the epoch's last batch, and with no batch before it {hook} raised "
        f"{type(error).__name__}: {message} ({frame.f_code.co_filename}:{line}). The rest of that call was skipped, "
        "and the epoch's end went on"
    )
