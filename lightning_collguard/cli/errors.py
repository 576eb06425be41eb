"""The subcommands of ``collguard``. Each has ``add_arguments(parser)`` and ``run(arguments)``."""

OK, FOUND, UNUSABLE, UNKNOWN = 0, 1, 2, 3
"""Exit codes: nothing is wrong; a fault was found; the input cannot be used; the command cannot tell."""


class InputError(Exception):
    """Shown to the user as one line."""
