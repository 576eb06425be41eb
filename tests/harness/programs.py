"""A seeded generator of legal multi-rank programs, and of the same programs with one fault.

A :class:`Program` is plain data: a short training run, and actions at given steps. Every rank goes through the actions
in the same order, and each action completes by itself, so no mix of them can deadlock.
"""

import ctypes
import functools
import multiprocessing
import os
import random
import signal
import subprocess
import threading
import time
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist

from harness.jobs import start
from harness.training import hardware, make_strategy, train
from lightning_collguard import CollGuard, phase

STEPS = 10
STEP_SECONDS = 0.1
"""Slow enough for the guard to see steady steps."""
PROBE_TIMEOUT = 2.0
FULL_EXIT_EVERY = 8
"""The ranks of one seed in this many go through the interpreter's whole shutdown, which doubles their CPU time."""
ALLOWED_OVERRUN = 15.0
"""A faulty program must be gone this many seconds after its unguarded timeout."""


@dataclass(frozen=True)
class Action:
    """One thing that some ranks do together, inside or after a step."""

    kind: str
    variant: str
    step: int
    ranks: tuple[int, ...]
    """Who takes part. Where roles differ, the first rank leads and the second answers."""
    inside: bool = False
    """Between the forward and backward passes, rather than after the step."""
    late: int | None = None
    """The rank that pauses before it does its part."""
    pause: float = 0.0
    groups: int = 0
    """How many process groups it has to itself. With none it uses the default group."""
    group_timeout: float | None = None
    groups_made_after: int | None = None
    """The step after which those groups are made; -1 is before the first."""
    lasts: int = 0
    """How many steps later it waits for what it left running."""

    def __str__(self):
        given = [(field.name, getattr(self, field.name), field.default) for field in fields(self)[5:]]
        details = "".join(f", {name}={value}" for name, value, default in given if value != default)
        where = "inside" if self.inside else "after"
        return f"{where} step {self.step}: {self.kind} ({self.variant}) on ranks {list(self.ranks)}{details}"


@dataclass(frozen=True)
class Fault:
    """What one rank does wrong, before the actions of that point in the program."""

    kind: str
    rank: int
    step: int
    inside: bool

    def __str__(self):
        return f"{'inside' if self.inside else 'after'} step {self.step}: FAULT, rank {self.rank} {self.kind}"


@dataclass(frozen=True)
class Program:
    """A training run of ``STEPS`` steps, and what its ranks do besides."""

    seed: int
    api: str
    world: int
    timeout: float
    """The strategy's, in seconds."""
    actions: tuple[Action, ...]
    gpu: bool = False
    fault: Fault | None = None

    def __str__(self):
        events = sorted(([self.fault] if self.fault else []) + list(self.actions), key=_position)
        backend = "NCCL" if self.gpu else "gloo"
        header = f"seed {self.seed}: {self.api}, {self.world} ranks, {backend}, timeout {self.timeout:g} s"
        return "\n  ".join([header, *map(str, events)])


def generate(seed, *, gpu=False):
    """Return the legal program of ``seed``. With ``gpu`` it leaves out what NCCL cannot do."""
    rng = random.Random(seed)
    api = rng.choice(["fabric", "trainer"])
    world = rng.choice([2, 2, 2, 3, 3, 4])
    # A whole step lies between two long pauses, so that no wait has to cover both.
    first = rng.randrange(STEPS)
    slow_steps = [first, (first + rng.randint(2, STEPS - 2)) % STEPS][: rng.choice([1, 1, 1, 1, 1, 2])]
    actions = [_draw(rng, api, world, gpu, step, slow=True) for step in slow_steps]
    actions += [_draw(rng, api, world, gpu, rng.randrange(STEPS), slow=False) for _ in range(rng.randint(2, 5))]
    rng.shuffle(actions)
    timeout = rng.choice([30 if gpu else 12, 60, 1800])
    return Program(seed, api, world, timeout, tuple(sorted(actions, key=_position)), gpu)


def inject_fault(program):
    """Return ``program`` with one fault, chosen by its seed, and with one short timeout on all its groups.

    A group with torch's default timeout would let the unguarded job hang for half an hour.
    """
    rng = random.Random(f"fault {program.seed}")
    timeout = 15 if program.gpu else 5
    step = rng.randrange(1, STEPS - 1)  # another step follows, in which the other ranks wait
    fault = Fault(rng.choice(list(FAULTS)), rng.randrange(program.world), step, inside=rng.random() < 0.5)
    actions = [
        replace(action, group_timeout=timeout) if action.groups and action.kind != "probe" else action
        for action in program.actions
    ]
    return replace(program, timeout=timeout, actions=tuple(actions), fault=fault)


def launch(program, *, guarded=True, **settings):
    """Start ``program`` on real ranks, and return its job. ``settings`` go to :func:`harness.start`."""
    patience = (program.timeout + ALLOWED_OVERRUN if program.fault else 25) + (60 if program.gpu else 15)
    return start(
        train,
        full_exit=program.seed % FULL_EXIT_EVERY == 0,
        api=program.api,
        world=program.world,
        gpu=program.gpu,
        timeout=program.timeout,
        guarded=guarded,
        steps=STEPS,
        pause=STEP_SECONDS,
        program=program,
        program_guarded=guarded,
        start=_on_start,
        step=_inside_step,
        after=_after_step,
        epoch_end=_on_epoch_end,
        **{"deadline": patience, **settings},
    )


def finished_cleanly(job):
    """Return whether every rank of an ended job exited with 0, with no fatal verdict and no process left."""
    return set(job.codes) == {0} and not job.leftovers and not any(each["fatal"] for each in job.incidents)


def drift_verdicts(job):
    """Return the summaries of the job's ``drifted`` verdicts. For a legal program, any is false."""
    return [each["summary"] for each in job.incidents if each["kind"] == "drifted"]


def overrun(program, job):
    """Return the seconds from a faulty program's unguarded timeout, counted from the fault, to the end of its job."""
    return job.ended - job.marked() - program.timeout


def wrong_culprits(program, job):
    """Return the culprit lists of the job's fatal verdicts that blame an innocent rank. Naming none is not wrong."""
    guilty = program.fault.rank
    right = [[], [guilty]]
    if program.fault.kind == "skips a collective":  # which looks the same as the other ranks adding one
        right.append([rank for rank in range(program.world) if rank != guilty])
    # Gloo aborts a rank that receives more bytes than it expected, and that rank is then truly dead.
    aborted = {rank for rank, code in enumerate(job.codes) if code == -signal.SIGABRT}
    return [
        each["culprits"]
        for each in job.incidents
        if each["fatal"]
        and each["culprits"] not in right
        and not (each["kind"] == "dead" and set(each["culprits"]) <= aborted)
    ]


def _position(event):
    return event.step, not event.inside


def _draw(rng, api, world, gpu, step, *, slow):
    """Return a random action at ``step``. A slow one keeps ranks waiting for 2 to 3 s."""
    variants = {
        name: [variant for variant in kind.variants if api == "fabric" or variant not in _FABRIC_ONLY]
        for name, kind in KINDS.items()
        if (kind.nccl or not gpu) and (slow or not kind.slow)
    }
    name = rng.choice([name for name in variants if variants[name]])
    kind = KINDS[name]
    variant = rng.choice(variants[name])
    groups = rng.choice(kind.groups)
    size = kind.size or (rng.randint(2, world) if groups else world)
    ranks = tuple(rng.sample(range(world), size))
    action = Action(name, variant, step, ranks, inside=kind.inside and rng.random() < 0.4, groups=groups)
    if variant == "after a save":
        action = replace(action, inside=False)
    if groups:
        timeout = PROBE_TIMEOUT if name == "probe" else rng.choice([None, None, 30 if gpu else 12, 300])
        action = replace(action, group_timeout=timeout, groups_made_after=rng.randint(-1, step - action.inside))
    if kind.lasting:
        action = replace(action, lasts=rng.choice([0, 1, 3, STEPS]))
    if name == "probe":  # its timeout is the pause
        return action
    return replace(action, late=rng.choice(ranks), pause=round(rng.uniform(2, 3) if slow else rng.uniform(0, 0.1), 2))


def _on_start(rank):
    rank.parts = [Part(rank, action) for action in rank.program.actions]
    rank.deferred = defaultdict(list)
    _make_groups(rank, -1)


def _inside_step(rank):
    _perform(rank, rank.step, inside=True)


def _after_step(rank):
    step = rank.step - 1
    _make_groups(rank, step)
    _perform(rank, step, inside=False)
    for wait in rank.deferred.pop(step, []):
        wait()


def _on_epoch_end(rank):
    for step in sorted(rank.deferred):
        for wait in rank.deferred[step]:
            wait()
    dist.barrier()


def _make_groups(rank, step):
    for part in rank.parts:
        action = part.action
        if action.groups_made_after == step:
            if action.kind == "probe":
                dist.barrier()  # the short timeout also bounds the making of the group
            timeout = {"timeout": timedelta(seconds=action.group_timeout)} if action.group_timeout else {}
            part.groups = [dist.new_group(sorted(action.ranks), **timeout) for _ in range(action.groups)]


def _perform(rank, step, *, inside):
    fault = rank.program.fault
    if fault and (fault.step, fault.inside) == (step, inside):
        if rank.rank == fault.rank:
            rank.mark()
            FAULTS[fault.kind]()
        elif fault.kind == "skips a collective":
            dist.barrier()
    for part in rank.parts:
        action, kind = part.action, KINDS[part.action.kind]
        if (action.step, action.inside) == (step, inside) and (kind.all_ranks or rank.rank in action.ranks):
            kind.perform(part)


class Part:
    """One rank's part in an action."""

    def __init__(self, rank, action):
        self.rank = rank
        self.action = action
        self.variant = action.variant
        self.groups = [None]

    @property
    def group(self):
        return self.groups[0]

    @property
    def role(self):
        """This rank's index in the action's ranks, or ``None``."""
        return self.action.ranks.index(self.rank.rank) if self.rank.rank in self.action.ranks else None

    @property
    def delay(self):
        """This rank's pause, in seconds."""
        return self.action.pause if self.rank.rank == self.action.late else 0.0

    def neighbour(self, offset):
        """Return the rank that is ``offset`` places further round the ring of the action's ranks."""
        return self.action.ranks[(self.role + offset) % len(self.action.ranks)]

    def tensor(self):
        return torch.ones(4, device=self.rank.device)

    def all_reduce(self, group_index=0, **settings):
        return dist.all_reduce(self.tensor(), group=self.groups[group_index], **settings)

    def defer(self, wait):
        """Call ``wait`` once the action has lasted its number of steps, or at the end of the epoch."""
        self.rank.deferred[self.action.step + self.action.lasts].append(wait)


def _in_thread(work, *, after=0.0):
    """Run ``work`` on a new thread, ``after`` seconds from now. Return a function that joins it and re-raises."""
    future = Future()

    def run():
        time.sleep(after)
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return lambda: (thread.join(), future.result())


def _pause(part):
    if part.variant == "holding the GIL":
        ctypes.PyDLL(None).usleep(int(part.delay * 1e6))
    elif part.variant == "on an event":
        threading.Event().wait(part.delay)
    else:
        time.sleep(part.delay)


def _collective(part):
    time.sleep(part.delay)
    size = len(part.action.ranks)
    if part.variant == "all_reduce":
        part.all_reduce()
    elif part.variant == "broadcast":
        dist.broadcast(part.tensor(), part.action.ranks[0], group=part.group)
    elif part.variant == "all_gather":
        dist.all_gather([part.tensor() for _ in range(size)], part.tensor(), group=part.group)
    elif part.variant == "all_gather_object":
        dist.all_gather_object([None] * size, part.role, group=part.group)
    else:
        dist.barrier(part.group)


def _barrier(part):
    time.sleep(part.delay)
    if part.variant == "mixed" and part.role == 0:
        dist.barrier()
    else:
        part.rank.strategy.barrier(f"role {part.role}")


def _second_thread(part):
    """Reduce on a group from a second thread: of every rank, or of all but the first, which uses its main thread."""
    if part.variant == "against a main thread" and part.role == 0:
        time.sleep(part.delay)
        part.all_reduce()
    else:
        part.defer(_in_thread(part.all_reduce, after=part.delay))


def _seeming_cycle(part):
    """Block two main threads on different groups, until a second thread joins one of them."""
    if part.variant == "crossed" and part.role is not None:
        join = _in_thread(lambda: part.all_reduce(1 - part.role), after=part.action.pause)
        part.all_reduce(part.role)
        join()
    elif part.variant == "through a barrier":
        if part.role == 0:
            part.all_reduce()
        elif part.role == 1:
            part.defer(_in_thread(part.all_reduce, after=part.action.pause))
        dist.barrier()
    elif part.variant == "through the next step":
        if part.role == 0:
            part.all_reduce()
        elif part.role == 1:
            part.rank.deferred[STEPS].append(_in_thread(part.all_reduce, after=part.action.pause))


def _periodic_thread(part):
    """Reduce a flag five times a second on a side thread, until every rank has raised it at the end of the epoch."""
    done = threading.Event()

    def beat():
        flag = torch.zeros(1)
        while not flag.item():
            done.wait(0.2)
            flag.fill_(done.is_set())
            dist.all_reduce(flag, dist.ReduceOp.MIN, group=part.group)

    join = _in_thread(beat)
    part.rank.deferred[STEPS].append(done.set)
    part.rank.deferred[2 * STEPS].append(join)
    time.sleep(part.delay)


def _asynchronous(part):
    time.sleep(part.delay)
    works = [part.all_reduce(async_op=True) for _ in range(2)]
    if part.variant == "waited late":
        part.defer(lambda: [work.wait() for work in works])
    elif part.variant == "waited in another order":
        for work in works[:: -1 if part.role % 2 else 1]:
            work.wait()
    elif part.variant == "polled":
        while not works[-1].is_completed():
            time.sleep(0.02)
        for work in works:
            work.wait()
    else:
        part.never_waited = works


FORMS = {
    "in lines": "def program():\n work = start()\n pause()\n other()\n work.wait()",
    "on one line": "def program(): work = start(); pause(); other(); work.wait()",
    "in helpers": "def finish(work): pause(); other(); work.wait()\ndef program(): finish(start())",
    "in a lambda": "program = lambda: (lambda work: (pause(), other(), work.wait()))(start())",
    "in a comprehension": "def program(): [(pause(), other(), work.wait()) for work in [start() for _ in [0]]]",
}
"""Ways to write the same program."""
FILE_NAMES = ("train.py", "<string>", "feedback.py", "my/torch/distributed/train.py")


def _opposite_order(part):
    """Enter two groups in an order that differs between ranks, which is legal because the first call does not block."""
    pause, form = part.variant.split(", ")
    seconds = part.action.pause if pause == "all pause" else part.delay
    scope = {
        "start": lambda: part.all_reduce(part.role % 2, async_op=True),
        "pause": functools.partial(time.sleep, seconds),  # it has no frame, so the program's line is the innermost
        "other": lambda: part.all_reduce(1 - part.role % 2),
    }
    exec(compile(FORMS[form], FILE_NAMES[part.action.step % len(FILE_NAMES)], "exec"), scope)
    scope["program"]()


def _send(part):
    time.sleep(part.delay)
    blocking, asynchronous = (dist.send, dist.isend) if part.role == 0 else (dist.recv, dist.irecv)
    arguments = (part.tensor(), part.neighbour(1), part.group)
    if part.variant == "send and recv":
        blocking(*arguments)
    elif part.variant == "isend and irecv":
        asynchronous(*arguments).wait()
    else:
        work = asynchronous(*arguments)
        part.defer(lambda: (work.wait(), arguments))  # the tensor must outlive the transfer


def _ring(part):
    time.sleep(part.delay)
    operations = [
        dist.P2POp(dist.isend, part.tensor(), part.neighbour(1), part.group),
        dist.P2POp(dist.irecv, part.tensor(), part.neighbour(-1), part.group),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


class FailingModule(L.LightningModule):
    """Raises ``ValueError`` on one rank, after the last collective of a fit."""

    def __init__(self, failing_rank):
        super().__init__()
        self.failing_rank = failing_rank
        self.weight = torch.nn.Parameter(torch.ones(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, index):
        return self.weight.sum()

    def on_fit_end(self):
        if self.global_rank == self.failing_rank:
            raise ValueError("cannot export the model")


def fit_and_fail(failing_rank, *, guarded, timeout):
    """Run a short ``trainer.fit`` that raises ``ValueError`` on ``failing_rank`` alone. Every rank must call it."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        strategy=make_strategy("trainer", timeout=timeout),
        callbacks=[CollGuard()] if guarded else [],
        max_epochs=1,
        enable_model_summary=False,
        **hardware(),
        **quiet,
    )
    trainer.fit(FailingModule(failing_rank), [torch.zeros(1)] * 2)


def _failed_fit(part):
    try:
        fit_and_fail(part.action.late, guarded=part.rank.program_guarded, timeout=part.rank.program.timeout)
    except ValueError:
        time.sleep(part.delay)


def _caught_error(part):
    try:
        if part.variant == "through a phase":
            with phase("trial"):
                raise ValueError("a trial that fails")
        raise ValueError("a batch to skip")
    except ValueError:
        time.sleep(part.delay)


def _probe(part):
    """Let the first rank try a side group that nobody else joins, and catch the timeout."""
    if part.variant == "after a save":
        part.rank.save()
    elif part.variant == "after a phase":
        with phase("before the probe") as progress:
            progress.advance()
    if part.role == 0:
        with suppress(RuntimeError):
            if part.variant == "monitored_barrier":
                dist.monitored_barrier(part.group, timedelta(seconds=PROBE_TIMEOUT))
            else:
                part.all_reduce()


def _bounded_wait(part):
    time.sleep(part.delay)
    if part.variant == "monitored_barrier":
        dist.monitored_barrier(part.group, timedelta(seconds=min(part.rank.program.timeout, 20)))
        return
    work = part.all_reduce(async_op=True)
    while not work.is_completed():
        with suppress(RuntimeError):
            work.wait(timedelta(seconds=0.5))
        if part.variant == "work.wait once":
            break
    part.defer(work.wait)


def _child_process(part):
    if part.variant == "subprocess":
        subprocess.run(["sleep", str(part.delay)], check=True)
        return
    if part.variant == "subprocess terminated":
        child = subprocess.Popen(["sleep", "1"])
        child.terminate()
        child.wait()
        time.sleep(part.delay)
        return
    # A child can miss a SIGTERM that comes right after the fork, so each also ends by itself.
    seconds = part.delay if part.variant == "joined" else 0.2
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(seconds,))
    child.start()
    if part.variant == "terminated":
        child.terminate()
    elif part.variant == "killed":
        child.kill()
    if part.variant == "joined":
        child.join()
    else:
        time.sleep(part.delay)
        part.defer(child.join)


def _save(part):
    time.sleep(part.delay if part.variant == "one rank late" else 0)
    part.rank.save()
    time.sleep(part.delay if part.variant == "one rank works on" else 0)


def _phase(part):
    if part.variant == "entered by one rank" and not part.delay:
        return
    with phase("work", total=10) as progress:
        for _ in range(10):
            time.sleep(part.delay / 10)
            if part.variant != "silent":
                progress.advance()


@dataclass(frozen=True)
class Kind:
    """How to perform one kind of action, and where it is legal."""

    perform: object
    variants: tuple[str, ...]
    groups: tuple[int, ...] = (0,)
    """The numbers of own groups to choose from."""
    size: int | None = None
    """How many ranks take part. ``None``: all on the default group, and two or more on a group of its own."""
    all_ranks: bool = False
    """``perform`` is called on the ranks that do not take part, too."""
    inside: bool = True
    lasting: bool = False
    slow: bool = False
    """It always takes seconds."""
    nccl: bool = True
    """NCCL cannot survive a timeout, nor use two groups in an order that differs between ranks."""


KINDS = {
    "pause": Kind(_pause, ("asleep", "on an event", "holding the GIL"), size=1),
    "collective": Kind(_collective, ("all_reduce", "broadcast", "all_gather", "all_gather_object", "barrier"), (0, 1)),
    "barrier": Kind(_barrier, ("the strategy's", "mixed")),
    "second thread": Kind(_second_thread, ("on every rank", "against a main thread"), (1,), lasting=True, nccl=False),
    "seeming cycle": Kind(
        _seeming_cycle,
        ("crossed", "through a barrier", "through the next step"),
        (2,),
        size=2,
        all_ranks=True,
        nccl=False,
    ),
    "periodic thread": Kind(_periodic_thread, ("all_reduce",), (1,), nccl=False),
    "asynchronous": Kind(
        _asynchronous, ("waited late", "waited in another order", "polled", "never waited"), (0, 1), lasting=True
    ),
    "opposite order": Kind(
        _opposite_order,
        tuple(f"{who}, {form}" for who in ("one pauses", "all pause") for form in FORMS),
        (2,),
        nccl=False,
    ),
    "send": Kind(_send, ("send and recv", "isend and irecv", "waited late"), (0, 1), size=2, lasting=True),
    "ring": Kind(_ring, ("batch_isend_irecv",), (0, 1)),
    "caught error": Kind(_caught_error, ("the user's own", "through a phase"), size=1),
    "failed fit": Kind(_failed_fit, ("from trainer.fit",), inside=False),
    "probe": Kind(
        _probe,
        ("all_reduce", "monitored_barrier", "after a save", "after a phase"),
        (1,),
        all_ranks=True,
        slow=True,
        nccl=False,
    ),
    "bounded wait": Kind(
        _bounded_wait, ("work.wait once", "work.wait in a loop", "monitored_barrier"), (0, 1), lasting=True, nccl=False
    ),
    "child process": Kind(
        _child_process,
        ("joined", "left running", "terminated", "killed", "subprocess", "subprocess terminated"),
        size=1,
        lasting=True,
    ),
    "save": Kind(_save, ("one rank late", "one rank works on"), inside=False),
    "phase": Kind(_phase, ("advancing", "silent", "entered by one rank")),
}
_FABRIC_ONLY = {"terminated", "from trainer.fit"}
"""A Trainer's forked child inherits a SIGTERM handler that calls a collective, and Trainers do not nest."""


def _spin():
    """Loop for ever on a tenth of a core, so that a thousand programs stay cheap."""
    while True:
        until = time.monotonic() + 0.005
        while time.monotonic() < until:
            pass
        time.sleep(0.045)


def _reread():
    path = Path("reread.bin")
    path.write_bytes(bytes(2**20))
    while True:
        path.read_bytes()
        time.sleep(0.1)


def _rewrite():
    while True:
        Path("rewritten.bin").write_bytes(bytes(2**19))
        time.sleep(0.1)


def _raise():
    raise ValueError("the injected fault")


FAULTS = {
    "sleeps": lambda: time.sleep(1000),
    "spins": _spin,
    "re-reads a file": _reread,
    "rewrites a file": _rewrite,
    "raises": _raise,
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "is frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "skips a collective": lambda: None,
    "adds a collective": lambda: dist.barrier(),
}
