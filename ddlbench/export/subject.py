"""The configuration that is being exported."""

from dataclasses import dataclass, field
from pathlib import Path

from ddlbench.analysis.results import StoredRun
from ddlbench.core.config import Config
from ddlbench.core.mesh import Mesh
from ddlbench.core.tasks import RunTask


@dataclass(frozen=True, kw_only=True)
class Subject:
    #: Its first repeat that ended well.
    run: StoredRun
    #: The task of repeat 0. If its implementation has no script, this has the closest one.
    task: RunTask
    #: The ranks and the cuts that the script has.
    mesh: Mesh
    #: What the user must know before relying on the script, in whole sentences.
    warnings: list[str] = field(default_factory=list)

    @property
    def config(self) -> Config:
        return self.task.config

    @property
    def study(self) -> Path:
        return self.run.study_folder

    @property
    def is_as_benchmarked(self) -> bool:
        return self.config.implementation == self.run.config.implementation

    @property
    def is_pipeline(self) -> bool:
        return self.config.layout is not None

    @property
    def uses_fsdp(self) -> bool:
        """Under `mesh`, it is FSDP that computes in bf16, even if there is nothing to shard."""
        if self.config.implementation == "mesh":
            return self.mesh.replicas[0] > 1 or self.config.precision == "bf16"
        return self.config.implementation == "fsdp"

    @property
    def steps_per_epoch(self) -> int:
        return self.task.data.train // self.config.global_batch

    @property
    def planned_steps(self) -> int:
        """The length of the learning rate's schedule."""
        config = self.config
        if config.epochs is None:
            return config.warmup_steps + (config.steps or 0)
        return config.epochs * self.steps_per_epoch

    @property
    def steps(self) -> int:
        """Those that the run made. They are fewer than planned if it stopped at its target."""
        return self.run.outcome["updates"] if self.config.stop_at_target else self.planned_steps

    def has_tuning(self, name: str) -> bool:
        return name in (self.run.outcome.get("tuning") or "").split(", ")
