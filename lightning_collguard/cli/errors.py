"""Define the exit codes of ``collguard``, and the error for input that it cannot use."""

from enum import IntEnum


class ExitCode(IntEnum):
    """What a command returns to the shell. docs/commands.md lists these for users."""

    OK = 0
    FAULT_FOUND = 1
    """``doctor`` found a fault, or ``demo`` did not go as it should."""
    BAD_INPUT = 2
    """The arguments or the input cannot be used. argparse uses the same code."""
    CAUSE_UNKNOWN = 3
    """``explain`` found no error that it knows."""
    CANNOT_START = 126
    NOT_FOUND = 127
    """``run`` could not start its command, or find it. Shells use the same codes."""
    INTERRUPTED = 130
    """Shells give this code for SIGINT."""
    BROKEN_PIPE = 141
    """Shells give this code for SIGPIPE."""


class InputError(Exception):
    """The arguments or the input cannot be used. The message is shown as one line, with no traceback."""
