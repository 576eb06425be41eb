"""Has the zygote fork a job's ranks, and waits for them. As torchrun does, it exits with 1 for any failure."""

import json
import os
import socket
import sys
import time
from pathlib import Path

address, world, *ports = sys.argv[1:]
attempt = int(os.environ["COLLGUARD_RESTART_COUNT"])
stems = [Path(f"process-{attempt + 1}-{rank}").absolute() for rank in range(int(world))]
for stale in [*Path().glob("ready-*"), *Path().glob(f"process-{attempt + 1}-*.exit")]:
    stale.unlink()
for rank, stem in enumerate(stems):
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": world}
    env = {**os.environ, **place, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ports[attempt]}
    request = {"stem": str(stem), "folder": os.getcwd(), "env": env, "path": []}
    with socket.socket(socket.AF_UNIX) as zygote:
        zygote.connect(address)
        zygote.sendall(json.dumps({**request, "netns": None, "torchrun": None, "forks_ranks": False}).encode() + b"\n")
        zygote.recv(1)
exits = [stem.with_suffix(".exit") for stem in stems]
while not all(path.exists() for path in exits):
    if any(path.exists() and path.read_text() == "-9" for path in exits[:1]):
        break  # as Lightning's launcher, which is rank 0, returns before the other ranks are done
    time.sleep(0.05)
sys.exit(int(any(not path.exists() or path.read_text() != "0" for path in exits)))
