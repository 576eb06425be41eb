"""Lightning calls this for each new Trainer, in every program. So it stands apart, and imports nothing until asked."""

import os


def callbacks() -> list[object]:
    """Return the ``Recovery`` that ``collguard run --recover DIR`` has asked for; nothing in any other program."""
    if not (dirpath := os.environ.get("COLLGUARD_RECOVER")):
        return []
    from lightning_collguard.recovery.trainer.callback import Recovery

    return [Recovery._for_unchanged_script(dirpath)]
