"""litgpt's own pretraining loop on litdata, guarded. Run it, kill it, and run it again.

``python examples/litgpt_pretrain.py`` uses FSDP on all GPUs, or DDP on two CPU ranks.
It needs ``litgpt`` and ``litdata``.
"""

import os
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.fabric.loggers import TensorBoardLogger
from lightning.fabric.strategies import DDPStrategy, FSDPStrategy
from litdata.streaming import Cache, TokensLoader
from litgpt import Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import LitData
from litgpt.model import Block

from lightning_collguard import guard

CONFIG = Config(name="tiny", n_layer=2, n_head=2, n_embd=32, block_size=32, padded_vocab_size=128)


def write_tokens(folder):
    """Random tokens, in litdata's format."""
    os.makedirs(folder)
    cache, generator = Cache(folder, chunk_size=33 * 64, item_loader=TokensLoader()), torch.Generator().manual_seed(0)
    for index in range(2048):
        cache[index] = torch.randint(128, (33,), generator=generator, dtype=torch.int32)
    cache.done()
    cache.merge()


if __name__ == "__main__":
    if not os.path.exists("tokens"):
        write_tokens("tokens")
    gpus = torch.cuda.device_count()
    devices = gpus or 2
    nodes = int(os.environ.get("WORLD_SIZE", devices)) // devices
    strategy = FSDPStrategy(auto_wrap_policy={Block}, state_dict_type="full") if gpus else DDPStrategy()
    logger = TensorBoardLogger("out/logs")

    strategy = guard(strategy, logger=logger)  # the one line

    fabric = L.Fabric(strategy=strategy, devices=devices, num_nodes=nodes, loggers=logger)
    fabric.launch()
    sys.argv[1:] = [CONFIG.name]  # litgpt stores its own command line with each checkpoint
    pretrain.main(
        fabric,
        devices,
        num_nodes=nodes,
        seed=42,
        initial_checkpoint_dir=None,
        resume="auto",
        config=CONFIG,
        data=LitData("tokens", num_workers=1),
        out_dir=Path("out"),
        tokenizer_dir=None,
        tokenizer=None,
        train=TrainArgs(
            save_interval=20,
            global_batch_size=4 * devices * nodes,
            micro_batch_size=2,
            lr_warmup_steps=5,
            max_tokens=80 * 4 * 32 * devices * nodes,
            max_norm=1.0,
        ),
        eval=EvalArgs(interval=50, max_iters=2),
        optimizer="AdamW",
    )
