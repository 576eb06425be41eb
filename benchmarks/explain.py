"""Time ``collguard explain`` on each kind of large log, piped in: ``python benchmarks/explain.py``."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from _shared import show

FAILURE = (Path(__file__).parents[1] / "tests/fixtures/logs/raised.log").read_bytes()
LINES = {
    "training output": "[rank{r}]: Epoch 3: step {n} loss 2.{n} lr 0.000{r} tokens/s 1{n} \x1b[32mok\x1b[0m\n",
    "progress bars, no newline": "\rEpoch 0:  4{r}%|####      | {n}/890000 [01:{r}2<3:10:07, 7.{r}it/s, v_num=0]",
    "NCCL_DEBUG=INFO": (
        "node-{r}:41{r}:5{n} [{r}] NCCL INFO AllReduce: opCount {n} count "
        "4096 datatype 7 root 0 comm 0x5{n} [nranks=3]\n"
    ),
    "a warning on every line": (
        "[rank{r}]:[W1225 10:15:0{r}.{n} store.cpp:9] request {n} failed with a timeout error, retrying\n"
    ),
    "one endless line": "x{r}y{n}",
    "an exception on every line": "[rank{r}]: request {n} failed: ConnectionError: reset, retrying\n",
}
MEGABYTES = dict.fromkeys(LINES, 500) | {"an exception on every line": 5}
"""Every line that names an exception is parsed, so that log is smaller."""


def measure(template, megabytes):
    """Pipe in such lines and then a real failure. Return the seconds, the peak memory and what was found."""
    block = "".join(template.format(r=n % 3, n=n) for n in range(20_000)).encode()
    started = time.perf_counter()
    command = [sys.executable, "-m", "lightning_collguard", "explain", "--json"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    for _ in range(round(megabytes * 10**6 / len(block))):
        process.stdin.write(block)
    process.stdin.write(b"\n" + FAILURE)
    peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    found = json.loads(process.communicate()[0])
    return [f"{time.perf_counter() - started:.1f}", f"{int(peak) / 1024:.0f}", found["kind"], found["culprits"]]


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    rows = ([name, MEGABYTES[name], *measure(line, MEGABYTES[name])] for name, line in LINES.items())
    show(["log", "MB", "seconds", "peak MB", "found", "on ranks"], rows)
