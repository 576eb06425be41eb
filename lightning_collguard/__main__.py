"""``python -m lightning_collguard``, which is how torchrun starts ``doctor``."""

from lightning_collguard.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
