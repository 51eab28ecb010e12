"""Which of a study's configurations is exported, and whether it may be."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ddlbench.analysis import labels
from ddlbench.analysis.answer import answers
from ddlbench.analysis.decision import UNDECIDED
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun, stored_runs
from ddlbench.core.config import Config
from ddlbench.core.errors import InputError
from ddlbench.core.options import Role
from ddlbench.core.script import is_script
from ddlbench.core.tasks import RunTask
from ddlbench.export import closest
from ddlbench.export.subject import Subject
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

#: The implementations that have a script of their own.
WITH_SCRIPT = (
    "pytorch",
    "ddp",
    "allreduce",
    "horovod",
    "fsdp",
    "deepspeed",
    "lightning",
    "gpipe-dist",
    "pipedream-flush",
    "mesh",
)
#: The settings that the export carries over, or whose loss differences.py states. A run that has
#: any other is refused, so that a new study key cannot be dropped silently.
_KNOWN_SETTINGS = """
    implementation dataset model data_fingerprint model_fingerprint workers workers_per_node device
    threads precision compile scaling batch_size warmup_steps lr momentum weight_decay schedule
    lr_batch synthetic steps epochs evals_per_epoch target stop_at_target microbatches layout cuts
    cutter memory_limit checkpoint deferred_batch_norm stage_data tuned tf32 backend phase optimizer
    clip accumulation sharding zero_stage offload sequence_length tensor_parallel pipeline_parallel
    pipeline_schedule lora pretrained lr_warmup compression powersgd_rank
"""


class ChoiceNeeded(InputError):
    """Its list of choices may be longer than an error's message usually is."""

    def __init__(
        self, problem: str, runs: list[StoredRun], recommended: Sequence[str] = ()
    ) -> None:
        super().__init__(problem)
        self.args = (f"{problem}. Give one of these to --config:\n{_choices(runs, recommended)}",)


def choose(study: Path, wanted: str | None) -> Subject:
    """The configuration that `wanted` names, or else the one that the study recommends."""
    runs = stored_runs(study)
    if not any(run.is_finished for run in runs):
        raise InputError(f"{study} has no finished run to export; see `ddlbench status`")
    config_id, warnings = _recommended(runs) if wanted is None else (_named(runs, wanted), [])
    repeats = sorted(
        (run for run in runs if run.config.id == config_id), key=lambda run: run.task.repeat
    )
    _check_kind(repeats[0].config)
    run = _sound_run(repeats)
    first = repeats[0].task
    assert isinstance(first, RunTask)
    if first.data.is_translation:
        raise InputError(f"{config_id} trains a translation model, which cannot be exported")
    mesh = IMPLEMENTATIONS[run.config.implementation].mesh(run.config)
    if run.config.layout:
        mesh = replace(mesh, replicas=run.mesh.replicas, cuts=run.mesh.cuts)
    if run.differs_from_serial or run.lacks_verification:
        warnings.append(f"This configuration is not verified: {run.verified_reason}.")
    if run.is_lossy:
        warnings.append(
            "Its gradient compression is lossy, so its weights are not those of serial training, "
            "and it may need more steps to learn as well."
        )
    if any(repeat.status == "diverged" for repeat in repeats):
        warnings.append("This configuration diverged in some of its repeats.")
    subject = Subject(run=run, task=first, mesh=mesh, warnings=warnings)
    return subject if run.config.implementation in WITH_SCRIPT else closest.to(subject)


def _recommended(runs: list[StoredRun]) -> tuple[str, list[str]]:
    training = [run for run in runs if run.config.phase == "training"]
    if not training:
        _check_kind(runs[0].config)
    by_workload = answers(ResultTables.of(training))
    if len(by_workload) > 1:
        best = [it.recommended.first_run.config.id for it in by_workload if it.recommended]
        problem = f"the study has {len(by_workload)} workloads, each with its own answer"
        raise ChoiceNeeded(problem, training, recommended=best)
    (answer,) = by_workload
    if answer.recommended is None:
        reasons = "; ".join(f"{it.name}: {it.reason}" for it in answer.left_out)
        raise ChoiceNeeded(f"the study recommends nothing ({reasons})", training)
    warnings = []
    if answer.verdict == UNDECIDED and (len(answer.contenders) > 1 or answer.left_out):
        warnings.append(
            "The study's answer is undecided. This configuration leads, but is not shown to be "
            "the fastest."
        )
    return answer.recommended.first_run.config.id, warnings


def _named(runs: list[StoredRun], wanted: str) -> str:
    """It may be a config_id, the beginning of one, or an implementation."""
    matches = [run for run in runs if run.config.implementation == wanted]
    matches = matches or [run for run in runs if wanted and run.config.id.startswith(wanted)]
    ids = {run.config.id for run in matches}
    if not ids:
        raise ChoiceNeeded(f'the study has no configuration "{wanted}"', runs)
    if len(ids) > 1:
        raise ChoiceNeeded(f'"{wanted}" is ambiguous: it fits {len(ids)} configurations', matches)
    return ids.pop()


def _choices(runs: list[StoredRun], recommended: Sequence[str]) -> str:
    by_id: dict[str, StoredRun] = {}
    for run in sorted(runs, key=lambda run: run.status != "ok"):
        by_id.setdefault(run.config.id, run)
    configs = [run.config for run in by_id.values()]
    varied = labels.differing(configs, Role.WORKLOAD, Role.VARIANT, Role.SIZED_VARIANT)
    lines = []
    for run in by_id.values():
        config = run.config
        description = labels.joined(
            f"{config.implementation} on {labels.counted(config.workers, 'worker')}",
            f"{config.model_label} on {config.data_label}"
            if config.phase == "training"
            else config.phase,
            labels.describe(config, varied),
        )
        state = None if run.status == "ok" else run.status
        state = "failed verification" if run.verified is False else state
        advice = "recommended" if config.id in recommended else None
        lines.append(f"  {config.id}  {labels.bracketed(description, state, advice)}")
    return "\n".join(lines)


def _check_kind(config: Config) -> None:
    if config.phase != "training":
        raise InputError(f"{config.id} measures {config.phase}, and only training can be exported")
    if is_script(config):
        raise InputError(f"{config.id} timed your own {config.model}; there is nothing to export")
    if config.implementation not in (*WITH_SCRIPT, *closest.IMPLEMENTATION):
        raise InputError(
            f"{config.id} uses {config.implementation}, for which there is no script to export. "
            f"There is one for {labels.listed(WITH_SCRIPT)}; choose such a run with --config"
        )
    for name, value in config.settings().items():
        if value is not None and name not in _KNOWN_SETTINGS.split():
            raise InputError(f"{config.id} has {name}: {value}, which export cannot carry over")


def _sound_run(repeats: list[StoredRun]) -> StoredRun:
    first = repeats[0]
    name = f"{first.config.id} ({first.config.implementation})"
    for run in repeats:
        if run.verified is False:
            raise InputError(
                f"{name} failed verification, and is not exported: {run.verified_reason}"
            )
    for run in repeats:
        if run.status == "ok":
            return run
    outcome = labels.joined(first.status, first.reason, separator=": ")
    raise InputError(f"{name} has no finished run to export ({outcome})")
