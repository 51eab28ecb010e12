"""What planning needs to know of each implementation. No torch."""

from collections.abc import Callable
from dataclasses import dataclass

from ddlbench.planning.layout import chunk, split
from ddlbench.planning.schedules import Rule
from ddlbench.spec import Config

#: The study keys that only some implementations use.
OPTIONS = (
    *("backend", "layout", "cuts", "memory_limit", "microbatches", "checkpoint"),
    "deferred_batch_norm",
)


@dataclass(frozen=True)
class Description:
    name: str
    summary: str
    trainer: str  # module:Class, within this package
    package: str | None = None  # what it needs beside torch
    options: tuple[str, ...] = ()
    rule: Rule = Rule.SYNCHRONOUS
    one_worker: bool = False
    one_process: bool = False  # which then drives every device, so on one node
    equal_replicas: bool = False
    equal_microbatches: bool = False
    pieces: Callable[[range, int], list[range]] = split  # how it makes micro-batches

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
        batch, replicas, pieces = config.global_batch, config.replicas, config.microbatches or 1
        if config.precision == "fp16" and self.is_pipeline:
            return "fp16 needs all stages to skip an overflow together, which they cannot; use bf16"
        if config.backend == "nccl" and config.device == "cpu":
            return "NCCL needs GPUs"
        if config.backend == "gloo" and config.device == "cuda" and self.name != "ddp":
            return f"{self.name} cannot use Gloo on GPUs"
        if config.compile and self.is_pipeline:
            return "pipeline stages cannot be compiled"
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
_ALL = (
    Description("pytorch", "one device; the baseline", "pytorch:PyTorch", one_worker=True),
    Description("ddp", "PyTorch's DistributedDataParallel", "ddp:DDP", options=("backend",)),
    Description(
        "horovod",
        "Horovod's DistributedOptimizer",
        "horovod:Horovod",
        package="horovod",
        options=("backend",),
    ),
    Description(
        "gpipe",
        "torchgpipe: one process drives every stage",
        "gpipe:GPipe",
        package="torchgpipe",
        options=("cuts", "memory_limit", "microbatches", "checkpoint", "deferred_batch_norm"),
        rule=Rule.GPIPE,
        one_process=True,
        pieces=chunk,
    ),
    Description(
        "pipedream",
        "asynchronous 1F1B with weight stashing",
        "pipedream:PipeDream",
        options=_PIPELINE,
        rule=Rule.STASH,
    ),
    Description(
        "pipedream-2bw",
        "asynchronous 1F1B with two weight versions",
        "pipedream:PipeDream",
        options=(*_PIPELINE, "microbatches"),
        rule=Rule.DOUBLE_BUFFERED,
    ),
    Description(
        "pipedream-flush",
        "1F1B, drained after each batch, on torch.distributed.pipelining",
        "pipelining:Pipelining",
        options=(*_PIPELINE, "microbatches"),
        rule=Rule.FLUSH,
        equal_replicas=True,
        equal_microbatches=True,
    ),
    Description(
        "gpipe-dist",
        "GPipe's schedule with a process a stage, on torch.distributed.pipelining",
        "pipelining:Pipelining",
        options=(*_PIPELINE, "microbatches"),
        rule=Rule.GPIPE,
        equal_replicas=True,
        equal_microbatches=True,
    ),
)
IMPLEMENTATIONS = {description.name: description for description in _ALL}
