"""What planning needs to know about an implementation. This module loads no torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ddlbench.core import options as study_keys
from ddlbench.core import script
from ddlbench.core.config import Config
from ddlbench.core.data import Model
from ddlbench.core.mesh import Mesh, split
from ddlbench.core.options import BY_TRACE, Option, Role
from ddlbench.core.schedules import Rule
from ddlbench.implementations import engine_keys, limits

#: They are listed by trainer, so that a plug-in which copies a built-in description, and changes
#: its trainer, does not claim to resume by accident.
_RESUMABLE_TRAINERS = (
    "ddlbench.implementations.allreduce:AllReduce",
    "ddlbench.implementations.ddp:DDP",
    "ddlbench.implementations.deepspeed:DeepSpeed",
    "ddlbench.implementations.fsdp:FSDP",
    "ddlbench.implementations.gpipe:GPipe",
    "ddlbench.implementations.horovod:Horovod",
    "ddlbench.implementations.lightning:Lightning",
    "ddlbench.implementations.mesh:trainer",
    "ddlbench.implementations.pipedream:PipeDream",
    "ddlbench.implementations.pipelining:Pipelining",
    "ddlbench.implementations.pytorch:PyTorch",
    "ddlbench.implementations.tensorflow.trainer:TensorFlow",
)


def mesh_of_layout(config: Config) -> Mesh:
    """One rank per replica. If the partitioner is to choose, this is only a placeholder."""
    return Mesh(config.replicas or [config.workers], config.cuts or [])


def _unchanged(config: Config) -> Config:
    return config


def _no_objection(config: Config) -> str | None:
    return None


@dataclass(frozen=True)
class Description:
    name: str
    summary: str
    #: Its `Trainer`, as package.module:Class. It is named rather than imported, as it needs torch.
    trainer: str
    #: The package that it needs besides torch.
    package: str | None = None
    #: The study keys that it uses: names from OPTIONS, and `Option`s of its own.
    options: tuple[str | Option[Any], ...] = ()
    #: Which version of the weights its gradients are computed with.
    rule: Rule = Rule.SYNCHRONOUS
    one_worker: bool = False
    #: Whether one process drives every device, so that it cannot leave a node.
    one_process: bool = False
    equal_replicas: bool = False
    equal_microbatches: bool = False
    #: How it splits a batch into micro-batches.
    pieces: Callable[[range, int], list[range]] = split
    phases: tuple[str, ...] = ("training",)
    #: Whether every node must have the same number of workers.
    even_nodes: bool = False
    fp16: bool = False
    #: Without fp64, it is verified in fp32, to a coarser tolerance.
    fp64: bool = True
    compiles: bool = True
    channels_last: bool = True
    #: The optimisers whose fused step it can use.
    fused: tuple[str, ...] = ("sgd", "adamw")
    gloo_on_gpus: bool = False
    #: Whether it runs only on NVIDIA's GPUs.
    needs_gpus: bool = False
    #: How it arranges the ranks of a configuration.
    mesh: Callable[[Config], Mesh] = mesh_of_layout
    #: Its `CostModel`, as package.module:Class; see advisor/costs.py. Without one, it gets no
    #: predictions.
    cost_model: str | None = None
    #: Why it cannot train a model that has these traits, if it cannot. See limits.py.
    model_refusal: Callable[[Config, Model], str | None] = limits.none
    #: A plug-in sets this if its trainer's `snapshot` and `restore` cover all of its state.
    #: A subclass may hold more than its base, so this is never assumed. See `can_resume`.
    resumes: bool = False
    #: The ways in which a pipeline can have its model cut. See workloads/cutters.py.
    cutters: tuple[str, ...] = (BY_TRACE,)
    #: Fills in the settings that follow from its own keys.
    settled: Callable[[Config], Config] = _unchanged
    #: Why it cannot run with these values of its own keys, if it cannot.
    keys_refusal: Callable[[Config], str | None] = _no_objection
    #: Whether `implementations: all` includes it, if it trains.
    is_in_all: bool = True
    #: Whether torch runs its passes. Otherwise torch's profiles say nothing about it, and a search
    #: tries it only if the study names it.
    runs_on_torch: bool = True
    #: A function of planning's `Inspection` and the `Config`, as package.module:function. It says
    #: why the model itself cannot be taken, where its traits do not show that.
    inspection_refusal: str | None = None
    #: An inference engine runs a graph that is exported from the model. It lists the precisions
    #: that it has, in place of autocast's, and its outputs are checked against torch's.
    engine_precisions: tuple[str, ...] = ()
    #: The installed packages, besides `package`, whose versions its results record.
    other_packages: tuple[str, ...] = ()
    #: What `pip install` has to be given, if that is not just `package`.
    to_install: str | None = None

    @property
    def is_engine(self) -> bool:
        return bool(self.engine_precisions)

    def is_verified_in(self, phase: str) -> bool:
        """In inference, torch is itself the reference."""
        return phase == study_keys.TRAINING or (phase == study_keys.INFERENCE and self.is_engine)

    @property
    def is_script(self) -> bool:
        """Whether it only times a user's script, and so has no trainer, model or data."""
        return self.name == script.NAME

    @property
    def trains(self) -> bool:
        """Whether it has a trainer for a study's models."""
        return study_keys.TRAINING in self.phases and not self.is_script

    @property
    def can_resume(self) -> bool:
        """Whether `save_every` applies to it."""
        return self.resumes or self.trainer in _RESUMABLE_TRAINERS

    @property
    def option_names(self) -> tuple[str, ...]:
        return tuple(option if isinstance(option, str) else option.name for option in self.options)

    @property
    def own_options(self) -> tuple[Option[Any], ...]:
        """The options that it declares itself. Each is a variant that only it uses."""
        return tuple(
            replace(option, role=Role.VARIANT, is_general=False, phases=self.phases)
            for option in self.options
            if isinstance(option, Option) and option is not study_keys.OPTIONS.get(option.name)
        )

    @property
    def is_pipeline(self) -> bool:
        return self.rule is not Rule.SYNCHRONOUS

    def processes(self, workers: int) -> int:
        return 1 if self.one_process else workers

    def default_microbatches(self, batch: int, stages: int) -> int:
        """A pipeline that drains after each batch idles less with more micro-batches. It gets up
        to four per stage, while each keeps eight samples. No pipeline gets fewer than its stages.
        """
        has_bubble = self.rule.drains and stages > 1
        preferred = max(stages, min(4 * stages, batch // 8)) if has_bubble else stages
        fewer = range(preferred, stages - 1, -1)
        more = range(preferred, batch + 1)
        return next((count for count in (*fewer, *more) if self._can_split(batch, count)), stages)

    def refusal(self, config: Config) -> str | None:
        """Why it cannot run this configuration, whatever the model and the site."""
        if reason := self._missing_feature(config) or self.keys_refusal(config):
            return reason
        if config.phase == "collectives":
            return "collectives need two workers or more" if config.workers < 2 else None
        return None if self.is_script else self._impossible_split(config)

    def _missing_feature(self, config: Config) -> str | None:
        if config.phase not in self.phases:
            # That module imports this one.
            from ddlbench.implementations.descriptions import IMPLEMENTATIONS

            others = [name for name, it in IMPLEMENTATIONS.items() if config.phase in it.phases]
            return f"{self.name} is not for {config.phase}; use {', '.join(others)}"
        if self.needs_gpus and config.device != "cuda":
            return f"{self.name} needs an NVIDIA GPU; set device: cuda"
        if reason := engine_keys.of_precision(config, self.name, self.engine_precisions):
            return reason
        if config.precision == "fp16" and not self.fp16:
            return f"{self.name} cannot skip an fp16 overflow on all workers together; use bf16"
        if config.clip and self.rule.is_asynchronous:
            return "clipping needs the whole gradient's norm, but these stages update separately"
        if self.even_nodes and config.workers % config.workers_per_node:
            return f"{self.name} needs the same number of workers on every node"
        if config.backend == "nccl" and config.device == "cpu":
            return "NCCL needs GPUs"
        if config.backend == "gloo" and config.device == "cuda" and not self.gloo_on_gpus:
            return f"{self.name} cannot use Gloo on GPUs"
        if config.compile and not self.compiles:
            return f"{self.name} cannot run a compiled model"
        return None

    def _impossible_split(self, config: Config) -> str | None:
        batch, passes = config.global_batch, config.passes
        has_auto_layout = config.replicas is None
        mesh = self.mesh(config)
        if mesh.size != config.workers:
            layout = config.layout or mesh.name
            return f"layout {layout} adds up to {mesh.size} workers, not {config.workers}"
        parts = passes if has_auto_layout else passes * max(mesh.replicas)
        if batch < parts:
            return f"a batch of {batch} cannot be split into {parts} parts"
        if config.microbatches and not self._can_split(batch, passes):
            return f"{self.name} cannot split a batch of {batch} into {passes} equal micro-batches"
        if has_auto_layout:
            return "cuts need a fixed layout, not auto" if config.cuts else None
        if self.equal_replicas and len(set(mesh.replicas)) > 1:
            return f"{self.name} needs equal replicas in every stage, not {config.layout}"
        if self.rule.needs_a_microbatch_per_stage and passes < mesh.stages:
            return f"{self.name} needs at least as many micro-batches as its {mesh.stages} stages"
        stages = mesh.stages * mesh.chunks
        if config.cuts and len(config.cuts) != stages - 1:
            made = f"cuts {config.cuts} make {len(config.cuts) + 1}"
            if mesh.chunks > 1:
                return f"{made} parts, but {mesh.stages} interleaved stages need {stages}"
            return f"{made} stages, not {stages}"
        return None

    def _can_split(self, batch: int, microbatches: int) -> bool:
        if microbatches > batch or (self.equal_microbatches and batch % microbatches):
            return False
        return len(self.pieces(range(batch), microbatches)) == microbatches
