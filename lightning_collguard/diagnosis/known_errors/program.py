"""List the known errors whose cause lies in the program, in how it was started, or in a checkpoint that it reads."""

from __future__ import annotations

from lightning_collguard.diagnosis.known_errors.pattern import ErrorPattern

PATTERNS = (
    ErrorPattern(
        "guard",
        r"collguard: .{5,80}; ending the job",
        "The guard ended the job.",
        "Read its report: `collguard show` on the job's log folder.",
    ),
    ErrorPattern(
        "detail-debug",
        r"does not support allgather_into_tensor_coalesced|Backend nccl is missing implementation of split",
        "TORCH_DISTRIBUTED_DEBUG=DETAIL wraps NCCL in a backend that cannot do "
        "what sharded tensors need, such as full_tensor().",
        "Unset TORCH_DISTRIBUTED_DEBUG, or gather with lightning_collguard.full_tensor, which works under it.",
    ),
    ErrorPattern(
        "duplicate-gpu",
        r"Duplicate GPU detected",
        "Two ranks use the same GPU, which NCCL does not allow.",
        "Start one rank per GPU, and select the device by the local rank before the first collective.",
    ),
    ErrorPattern(
        "no-such-gpu",
        r"(CUDA error:|Cuda failure.{0,6}) invalid device ordinal|ProcessGroupNCCL is only supported with GPUs",
        "A rank asked for a GPU that it cannot see.",
        "Start no more ranks on a host than it has GPUs, select the device by the local rank, "
        "and check CUDA_VISIBLE_DEVICES.",
    ),
    ErrorPattern(
        "no-nccl",
        r"Distributed package doesn't have NCCL built in",
        "This build of torch has no NCCL, as on Windows, macOS and in CPU builds.",
        "Use the gloo backend, or install a CUDA build on Linux.",
    ),
    ErrorPattern(
        "cpu-tensor",
        r"No backend type associated with device type cpu|Tensors must be CUDA and dense",
        "A tensor on the CPU was passed to a collective of NCCL, which works only on the GPU.",
        "Move the tensor to the rank's device. "
        "A metric's state moves with the model only if the metric is a submodule.",
    ),
    ErrorPattern(
        "not-launched",
        r"Default process group has not been initialized|environment variable \w+ expected, but not set",
        "torch.distributed was used before the process group was initialized, "
        "or the script was started without a launcher.",
        "Call collectives after fabric.launch(), or, in a Trainer, no earlier than setup(). "
        "Start plain torch with torchrun.",
    ),
    ErrorPattern(
        "rank-clash",
        r"ranks has already checked in|mismatch in rank count from procs|"
        r"in Lightning, but the (number of|product)",
        "Two processes claim the same rank, or the ranks and their launcher disagree on how many there are.",
        "Give each node its own NODE_RANK and the same num_nodes and devices. "
        "Under SLURM, --ntasks-per-node must equal devices.",
    ),
    ErrorPattern(
        "extra-ranks",
        r"store_based_barrier_key:\d+ \(world_size=(\d+), (?:worker_count|num_workers_joined)=(\d+)",
        "More processes joined the job than its world size. Some ranks were started twice, "
        "or the store holds an earlier run's entries.",
        "Use only one launcher, such as torchrun or mp.spawn, and end leftover ranks. "
        "With a file:// init_method, delete that file before each run.",
        condition=lambda match: int(match[2]) > int(match[1]),
    ),
    ErrorPattern(
        "launch-failed",
        r"srun: error: (Task launch for [\w.=+]+ failed|Unable to create step)",
        "SLURM could not start the job's processes. The reason is at the end of the error's line.",
        "Check that srun asks for no more than the job was given. Report a fault of a node to the cluster's operators.",
    ),
    ErrorPattern(
        "cuda-after-fork",
        r"Cannot re-initialize CUDA in forked subprocess|create new processes if CUDA is already initialized",
        "A forked process, such as a loader worker or a notebook's rank, "
        "used CUDA after its parent had initialized CUDA.",
        "Keep datasets on the CPU. In a notebook, leave CUDA alone until the ranks have started.",
    ),
    ErrorPattern(
        "different-models",
        r"DDP expects same model across all ranks|appears not to match (sizes|strides) of the same param",
        "DDP found that the ranks' models have different parameters. A count of 0, or an absurd one, "
        "means instead that its check timed out or paired with another collective.",
        "Build the same model on every rank, with no size taken from a rank's own data, and wrap it on all at once.",
    ),
    ErrorPattern(
        "size-mismatch",
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives|inconsistent \d+ params|"
        r"Message truncated : received \d+ bytes|message truncated : receiving \d+ bytes|collective mismatch error",
        "Ranks passed different shapes to one collective, or were in different collectives. "
        "If this happens while NCCL starts, the ranks' NCCL versions or settings differ.",
        "Make every rank call the same collectives in the same order, with the same shapes.",
    ),
    ErrorPattern(
        "garbled",
        r"Tried to allocate more than 1EB",
        "An exchange of objects received garbage, so it had paired with another collective.",
        "Look for a save, gather or broadcast that only some ranks call.",
        may_follow_timeout=True,
        in_traceback=r" in _tensor_to_object raised (EOFError|\S*UnpicklingError)",
    ),
    ErrorPattern(
        "unused-parameters",
        r"Expected to have finished reduction|parameters that were not used in producing the loss",
        "Some parameters got no gradient in a step, or its backward pass was skipped, and DDP was still waiting.",
        "Use those parameters in the loss on every rank, freeze them, or pass find_unused_parameters=True. "
        "To drop a batch, multiply its loss by 0 and still run backward.",
    ),
    ErrorPattern(
        "reused-parameters",
        r"Expected to mark a variable ready only once",
        "DDP got a parameter's gradient twice in one step, as with reentrant activation checkpointing, "
        "or a parameter that is used outside forward().",
        "Pass use_reentrant=False to checkpoint(), or static_graph=True to DDP.",
    ),
    ErrorPattern(
        "skipped-step",
        r"Skipping the `training_step` by returning None in distributed training",
        "One rank cannot skip a step, since the others wait for its gradients.",
        "To drop a batch, multiply its loss by 0 and return that.",
    ),
    ErrorPattern(
        "monitor-missing",
        r"could not find the monitored key in the returned metrics|"
        r"Early stopping conditioned on metric `[^`]+` which is not",
        "ModelCheckpoint and EarlyStopping run on every rank, and this rank has not logged the key that they monitor.",
        "Log that key on every rank, with sync_dist=True and without rank_zero_only.",
    ),
    ErrorPattern(
        "worker-timeout",
        r"DataLoader timed out after",
        "A loader worker gave no batch within the loader's own timeout.",
        "Look for a slow or hung read in the dataset. CollGuard or guard() would name the line inside the worker.",
    ),
    ErrorPattern(
        "ray-report",
        r"(ray\.train\.report|SynchronizationActor).{0,120}?has not been called by all",
        "Only some workers called ray.train.report, which waits for every worker.",
        "Call it on every worker, unconditionally.",
    ),
    ErrorPattern(
        "checkpoint-damaged",
        r"PytorchStreamReader failed reading (zip archive|file)|"
        r"(PytorchStreamReader failed locating file |file not found: \w+/)data/\d|"
        r"while deserializing header: (MetadataIncompleteBuffer|incomplete metadata|HeaderTooSmall|header too small)",
        "A checkpoint, or another file of saved tensors, is truncated or damaged, as after a kill during its write. "
        "The same error appears while another process is still writing the file.",
        "Use an older checkpoint, or copy the file again. "
        "If one rank writes the file and others read it, put a barrier between the write and the reads.",
        in_traceback=(
            r"torch[/\\]serialization\.py in \w*load\w* raised (EOFError|.*(invalid load key|data was truncated))|"
            r"checkpoint[/\\]state_dict_loader\.py in local_step raised AssertionError(: metadata is None)?$"
        ),
    ),
    ErrorPattern(
        "checkpoint-mismatch",
        r"Error\(s\) in loading state_dict for|Missing key in checkpoint state_dict",
        "The checkpoint does not fit the model: their parameters have different names or shapes.",
        "Build the model with the settings of the run that saved it. The error lists the keys that differ.",
    ),
    ErrorPattern(
        "weights-only",
        r"Weights only load failed",
        "torch.load could not read a file with weights_only=True, which is its default from torch 2.6. "
        "Usually the file holds objects other than tensors.",
        "If the error names a class, allow it with torch.serialization.add_safe_globals. "
        "Pass weights_only=False only for a file that you trust.",
    ),
)
