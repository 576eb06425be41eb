"""This module lists the known errors of reading a checkpoint."""

from __future__ import annotations

from lightning_collguard.diagnosis.known_errors.pattern import ErrorPattern, ErrorRole

PATTERNS = (
    ErrorPattern(
        "checkpoint-damaged",
        ErrorRole.CAUSE,
        r"PytorchStreamReader failed reading (zip archive|file)|"
        r"(PytorchStreamReader failed locating file |file not found: \w+/)data/\d|"
        r"while deserializing header: (MetadataIncompleteBuffer|incomplete metadata|HeaderTooSmall|header too small)",
        "A checkpoint, or another file of saved tensors, is truncated or damaged, as after a kill during its write. "
        "It reads the same while another process is still writing it.",
        "Use an older checkpoint, or copy the file again. If a rank writes it as others read, put a barrier between.",
        in_traceback=(
            r"torch[/\\]serialization\.py in \w*load\w* raised (EOFError|.*(invalid load key|data was truncated))|"
            r"checkpoint[/\\]state_dict_loader\.py in local_step raised AssertionError(: metadata is None)?$"
        ),
    ),
    ErrorPattern(
        "checkpoint-mismatch",
        ErrorRole.CAUSE,
        r"Error\(s\) in loading state_dict for|Missing key in checkpoint state_dict",
        "The checkpoint does not fit the model: their parameters have different names or shapes.",
        "Build the model with the settings of the run that saved it. The error lists the keys that differ.",
    ),
    ErrorPattern(
        "weights-only",
        ErrorRole.CAUSE,
        r"Weights only load failed",
        "torch.load could not read a file with weights_only=True, which is its default from torch 2.6. "
        "Usually the file holds objects other than tensors.",
        "If the error names a class, allow it with torch.serialization.add_safe_globals. "
        "Pass weights_only=False only for a file that you trust.",
    ),
)
