"""What planning needs to know of each implementation. No torch."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points

from ddlbench.planning.layout import chunk, split
from ddlbench.planning.schedules import Rule
from ddlbench.spec import Config

#: The study keys that only some implementations use.
OPTIONS = (
    *("backend", "layout", "cuts", "memory_limit", "microbatches", "checkpoint"),
    *("deferred_batch_norm", "accumulation", "sharding", "zero_stage"),
)


@dataclass(frozen=True)
class Description:
    name: str
    summary: str
    trainer: str  # package.module:Class
    package: str | None = None  # what it needs beside torch
    options: tuple[str, ...] = ()
    rule: Rule = Rule.SYNCHRONOUS
    one_worker: bool = False
    one_process: bool = False  # which then drives every device, so on one node
    equal_replicas: bool = False
    equal_microbatches: bool = False
    pieces: Callable[[range, int], list[range]] = split  # how it makes micro-batches
    phases: tuple[str, ...] = ("training",)
    even_nodes: bool = False  # every node must have as many workers
    fp16: bool = False
    fp64: bool = True  # without it, verification is in fp32, and coarser
    compiles: bool = True
    channels_last: bool = True
    fused: tuple[str, ...] = ("sgd", "adamw")  # the optimisers whose fused step it can use
    gloo_on_gpus: bool = False

    @property
    def is_pipeline(self) -> bool:
        return self.rule is not Rule.SYNCHRONOUS

    def processes(self, workers: int) -> int:
        return 1 if self.one_process else workers

    def default_microbatches(self, batch: int, stages: int) -> int:
        """A pipeline that drains after each batch idles less with more: up to four a stage, while
        each keeps eight samples. Never fewer than the stages."""
        drains = self.rule.stretch(stages, 1) > 1
        most = max(stages, min(4 * stages, batch // 8)) if drains else stages
        counts = (*range(most, stages - 1, -1), *range(most, batch + 1))
        return next((count for count in counts if self._divides(batch, count)), stages)

    def refusal(self, config: Config) -> str | None:
        """Why it cannot run this configuration, whatever the model and the site."""
        batch, replicas, pieces = config.global_batch, config.replicas, config.pieces
        if config.phase not in self.phases:
            able = ", ".join(d.name for d in IMPLEMENTATIONS.values() if config.phase in d.phases)
            return f"{self.name} is not for {config.phase}; use {able}"
        if config.precision == "fp16" and not self.fp16:
            return (
                f"{self.name} cannot here skip an fp16 overflow on all workers together; use bf16"
            )
        if config.clip and self.rule.delay(2):
            return "clipping needs the whole gradient's norm, and these stages update out of step"
        if self.even_nodes and config.workers % config.workers_per_node:
            return f"{self.name} needs the same number of workers on every node"
        if config.backend == "nccl" and config.device == "cpu":
            return "NCCL needs GPUs"
        if config.backend == "gloo" and config.device == "cuda" and not self.gloo_on_gpus:
            return f"{self.name} cannot use Gloo on GPUs"
        if config.compile and not self.compiles:
            return f"{self.name} cannot run a compiled model"
        if config.phase == "collectives":
            return "collectives need two workers or more" if config.workers < 2 else None
        if replicas and sum(replicas) != config.workers:
            return (
                f"layout {config.layout} adds up to {sum(replicas)} workers, not {config.workers}"
            )
        if batch < (needed := pieces * max(replicas or [1])):
            return f"a batch of {batch} cannot be split into {needed} pieces"
        if not self._divides(batch, pieces):
            return f"{self.name} cannot split a batch of {batch} into {pieces} equal micro-batches"
        if replicas is None:
            return "cuts need a fixed layout, not auto" if config.cuts else None
        if self.equal_replicas and len(set(replicas)) > 1:
            return f"{self.name} needs equal replicas in every stage, not {config.layout}"
        if self.rule.needs_a_microbatch_per_stage and pieces < len(replicas):
            return f"{self.name} needs at least as many micro-batches as its {len(replicas)} stages"
        if config.cuts and len(config.cuts) != len(replicas) - 1:
            return f"cuts {config.cuts} make {len(config.cuts) + 1} stages, not {len(replicas)}"
        return None

    def _divides(self, batch: int, count: int) -> bool:
        if count > batch or (self.equal_microbatches and batch % count):
            return False
        return len(self.pieces(range(batch), count)) == count


_PIPELINE = ("backend", "layout", "cuts", "memory_limit")
_PLAIN = ("accumulation", "checkpoint")
_PARALLEL = (*_PLAIN, "backend")
_OURS = "ddlbench.implementations"
_ALL = (
    Description(
        "pytorch", "one device; the baseline", f"{_OURS}.pytorch:PyTorch",
        options=_PLAIN, one_worker=True, fp16=True, phases=("training", "inference"),
    ),
    Description(
        "ddp", "PyTorch's DistributedDataParallel", f"{_OURS}.ddp:DDP",
        options=_PARALLEL, fp16=True, gloo_on_gpus=True,
    ),
    Description(
        "horovod", "Horovod's DistributedOptimizer", f"{_OURS}.horovod:Horovod", "horovod",
        options=_PARALLEL, fp16=True, phases=("training", "collectives"),
    ),
    Description(
        "gpipe", "torchgpipe: one process drives every stage", f"{_OURS}.gpipe:GPipe", "torchgpipe",
        options=("cuts", "memory_limit", "microbatches", "checkpoint", "deferred_batch_norm"),
        rule=Rule.GPIPE, one_process=True, pieces=chunk, compiles=False,
    ),
    Description(
        "pipedream", "asynchronous 1F1B with weight stashing", f"{_OURS}.pipedream:PipeDream",
        options=_PIPELINE, rule=Rule.STASH, compiles=False,
    ),
    Description(
        "pipedream-2bw", "asynchronous 1F1B with two versions", f"{_OURS}.pipedream:PipeDream",
        options=(*_PIPELINE, "microbatches"), rule=Rule.DOUBLE_BUFFERED, compiles=False,
    ),
    Description(
        "pipedream-flush", "torch's Schedule1F1B", f"{_OURS}.pipelining:Pipelining",
        options=(*_PIPELINE, "microbatches"), rule=Rule.FLUSH,
        equal_replicas=True, equal_microbatches=True, compiles=False,
    ),
    Description(
        "gpipe-dist", "torch's ScheduleGPipe", f"{_OURS}.pipelining:Pipelining",
        options=(*_PIPELINE, "microbatches"), rule=Rule.GPIPE,
        equal_replicas=True, equal_microbatches=True, compiles=False,
    ),
    Description(
        "fsdp", "PyTorch's fully_shard, by block", f"{_OURS}.fsdp:FSDP",
        options=(*_PARALLEL, "sharding"), even_nodes=True, channels_last=False, fused=("adamw",),
    ),
    Description(
        "deepspeed", "DeepSpeed's ZeRO, stages 0 to 3", f"{_OURS}.deepspeed:DeepSpeed", "deepspeed",
        options=(*_PARALLEL, "zero_stage"), channels_last=False, fp64=False, compiles=False,
    ),
    Description(
        "lightning", "Lightning's Trainer, with DDP", f"{_OURS}.lightning:Lightning", "lightning",
        options=_PARALLEL, even_nodes=True,
    ),
    Description(
        "allreduce", "an all-reduce after the backward pass", f"{_OURS}.allreduce:AllReduce",
        options=_PARALLEL, fp16=True, gloo_on_gpus=True,
    ),
    Description(
        "replicas", "independent copies of the model", f"{_OURS}.pytorch:PyTorch",
        fp16=True, phases=("inference",),
    ),
    Description(
        "distributed", "torch.distributed itself", f"{_OURS}.distributed:Distributed",
        options=("backend",), phases=("collectives",),
    ),
)  # fmt: skip
IMPLEMENTATIONS = {description.name: description for description in _ALL}
BUILT_IN = tuple(IMPLEMENTATIONS)

for _entry in entry_points(group="ddlbench.implementations"):
    try:
        _found = _entry.load()
        if IMPLEMENTATIONS.setdefault(_found.name, _found) is not _found:
            raise ValueError(f'the name "{_found.name}" is taken')
    except Exception as error:  # somebody else's fault must not stop every command
        warnings.warn(f"the implementation {_entry.value} was not added: {error}", stacklevel=1)
