"""LightningCLI, guarded from its YAML alone: ``python examples/cli.py fit --config examples/cli.yaml``."""

from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

if __name__ == "__main__":
    LightningCLI(BoringModel)
