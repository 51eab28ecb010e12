"""The advice, in words and tables. Every prediction in it is marked as one.

advisor/search.py finds and ranks the choices. This module groups a folder's runs for it, and words
what it returns. evidence.py sets that against what the runs measured.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ddlbench.advisor.measurements import LinkKind
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.search import Choice, Question, Ranking, StudiedRun, Variant, rank
from ddlbench.analysis import advice_parts, labels
from ddlbench.analysis.estimates import RATE, TIME_TO_TARGET
from ddlbench.analysis.evidence import USUAL_ERROR, Evidence, evidence_of
from ddlbench.analysis.public import has_hidden_settings, public_message
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.tables import (
    Cell,
    Number,
    Table,
    Text,
    figure,
    percentage,
    predicted,
    with_interval,
)
from ddlbench.core import folder as folders
from ddlbench.core import options, spelling
from ddlbench.core.errors import InputError
from ddlbench.core.mesh import Mesh
from ddlbench.core.options import TRAINING, Role
from ddlbench.core.records import Record
from ddlbench.core.tasks import RunTask, ScriptTask

T = TypeVar("T")

MOST_WORKERS = 2**16
MOST_SIZES = 16
#: A longer list of cuts would make the table too wide.
MOST_CUTS_SHOWN = 7
_LINK_WORDS: dict[LinkKind, str] = {"within": "within a node", "between": "between nodes"}
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s"'(=])[~/][^\s"')]+""")


def question(workers: Any = None, bandwidth: Any = None, scaling: Any = None) -> Question:
    """The question that these values ask, as people type them. Raises `InputError`."""
    return Question(
        workers=parsed("workers", workers, _sizes) or (),
        bandwidth=parsed("bandwidth", bandwidth, spelling.bandwidth),
        scaling=parsed("scaling", scaling or None, options.SCALING.parse),
    )


def parsed(name: str, typed: Any, parse: Callable[[Any], T]) -> T | None:
    try:
        return None if typed is None else parse(typed)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def _sizes(typed: Any) -> tuple[int, ...]:
    sizes = sorted({spelling.integer(size) for size in spelling.numbers(typed)})
    if not sizes or sizes[0] < 1 or sizes[-1] > MOST_WORKERS:
        raise ValueError(f"each must be from 1 to {MOST_WORKERS:,}")
    if len(sizes) > MOST_SIZES:
        raise ValueError(f"at most {MOST_SIZES} sizes can be asked about at once")
    return tuple(sizes)


@dataclass(frozen=True, kw_only=True)
class Advice:
    """The advice for one workload. It has either a ranking or a reason."""

    title: str
    #: The workload's runs, in any state.
    runs: list[StoredRun]
    question: Question
    ranking: Ranking | None = None
    #: Why nothing can be predicted for this workload.
    reason: str | None = None

    @property
    def has_choices(self) -> bool:
        return self.ranking is not None and bool(self.ranking.choices)

    def section(self, public: bool = False) -> list[Text | Table]:
        """A heading, a recommendation, the table and its notes. Without a ranking it is empty."""
        ranking = self.ranking
        if ranking is None:
            return []
        run = self.runs[0]
        parts: list[Text | Table] = [Text(f"Predicted for {self.title}", "h3")]
        evidence = evidence_of(self.runs)
        if ranking.choices:
            parts.append(Text(_recommendation(ranking.choices, evidence)))
            parts.append(Table(_table_rows(ranking, run, evidence), f"predicted {self.title}"))
        notes = [
            *(evidence.notes() if evidence else []),
            _source_note(ranking.profile, run),
            *_link_notes(ranking, run),
            *_order_notes(ranking.choices, evidence),
            *_learning_notes(ranking.choices, run, self.question),
            *_profile_notes(ranking.profile, run),
            *_unpredicted_notes(ranking, run, public),
        ]
        return parts + [Text(note) for note in notes]

    def records(self) -> list[Record]:
        """The table as `--format json` prints it."""
        evidence, data = evidence_of(self.runs), _task_of(self.runs[0]).data
        choices = self.ranking.choices if self.ranking else []
        records = []
        for choice in evidence.in_order(choices) if evidence else choices:
            config = choice.config
            rate = evidence.measured(choice, RATE) if evidence else None
            seconds = config.global_batch / rate.value if rate else None
            record = advice_parts.record(config, choice.mesh, choice.prediction, data, seconds)
            left_out = evidence.left_out(choice) if evidence else None
            if left_out and left_out.run.status == "out_of_memory":
                record["fits"] = False
            records.append(record | {"as_studied": choice.as_studied})
        return records


def sections(
    runs: list[StoredRun],
    workers: Any = None,
    bandwidth: Any = None,
    scaling: Any = None,
    public: bool = False,
) -> list[Any]:
    """The advice as a report shows it. Workloads that have no profile are left out."""
    predictable = [run for run in runs if not has_hidden_settings(run.config)]
    entries = rankings(predictable, question(workers, bandwidth, scaling))
    return [part for entry in entries for part in entry.section(public)]


def rankings(runs: list[StoredRun], question: Question) -> list[Advice]:
    """The advice for each training workload among these runs."""
    training = [run for run in runs if run.config.phase == TRAINING]
    return [_advice(title, workload, question) for title, workload in _workloads(training)]


def _workloads(runs: list[StoredRun]) -> Iterator[tuple[str, list[StoredRun]]]:
    """The runs that can be ranked together, with a title that tells them from the others."""
    has_several_studies = len({run.study for run in runs}) > 1
    by_subject = defaultdict(list)
    for run in runs:
        by_subject[run.subject].append(run)
    for subject, subject_runs in by_subject.items():
        differing = labels.differing([run.config for run in subject_runs], Role.WORKLOAD)
        by_workload = defaultdict(list)
        for run in subject_runs:
            by_workload[labels.describe(run.config, differing), run.study].append(run)
        for (settings, study), workload in by_workload.items():
            title = labels.bracketed(subject, settings, study if has_several_studies else None)
            yield title, workload


def _advice(title: str, runs: list[StoredRun], question: Question) -> Advice:
    advice = Advice(title=title, runs=runs, question=question)
    if isinstance(runs[0].task, ScriptTask):
        return replace(advice, reason="ddlbench does not know a script's model")
    if runs[0].config.compile:
        return replace(advice, reason="compiled models are not predicted")
    if runs[0].config.precision == "int8":
        return replace(advice, reason="int8 is only for inference")
    first_by_cutter: dict[bool, StoredRun] = {}
    for run in runs:
        first_by_cutter.setdefault(_task_of(run).model.is_cut_by_blocks, run)
    loaded = {cutter: Profile.load(_profile_folder(run)) for cutter, run in first_by_cutter.items()}
    profiles = {cutter: profile for cutter, profile in loaded.items() if profile}
    if not profiles:
        return replace(advice, reason=_why_there_is_no_profile(runs))
    return replace(advice, ranking=rank([_studied(run) for run in runs], profiles, question))


def _task_of(run: StoredRun) -> RunTask:
    assert isinstance(run.task, RunTask), "every training run is a RunTask"
    return run.task


def _studied(run: StoredRun) -> StudiedRun:
    layout = run.outcome.get("layout") or ""
    return StudiedRun(
        task=_task_of(run),
        study_folder=run.study_folder,
        status=run.status,
        verified=run.verified,
        differs_from_serial=run.differs_from_serial,
        stages=len(layout.split("-")),
        samples_to_target=run.outcome.get("samples_to_target"),
    )


def _current_site(run: StoredRun) -> str:
    """The site that the run's study now names. A finished run may be from an earlier one."""
    return folders.plan(run.study_folder).get("site") or run.site


def _profile_folder(run: StoredRun) -> Path:
    return run.study_folder / replace(_task_of(run), site=_current_site(run)).profile_path


def _why_there_is_no_profile(runs: list[StoredRun]) -> str:
    outcome = folders.outcome(_profile_folder(runs[0]))
    if outcome.get("reason"):
        return f"its profile ended as {outcome['status']}: {outcome['reason']}"
    if all(run.status == "unsupported" for run in runs):
        return f"it has no profile, and cannot run: {runs[0].reason}"
    return "it has no profile yet; `ddlbench advise STUDY --out DIR` makes one"


# The recommendation and the table.


def name_of(variant: Variant) -> str:
    """As in "deepspeed (zero stage 3)"."""
    settings = {name: labels.as_setting(value) for name, value in variant.settings.items()}
    return labels.bracketed(variant.implementation, labels.in_words(settings))


def _recommendation(choices: list[Choice], evidence: Evidence | None) -> str:
    best, *others = choices
    name = f"{name_of(best.variant)} on {labels.counted(best.config.workers, 'worker')}"
    if evidence:
        is_another_layout = not best.as_studied and any(
            (other.variant, other.config.workers) == (best.variant, best.config.workers)
            for other in others
        )
        favourite = f"another layout of {name}" if is_another_layout else name
        if measured := evidence.recommendation(best, favourite):
            return measured
    if not best.prediction.fits:
        return "Nothing here is likely to fit in memory. Lower the batch size, or add workers."
    if best.is_unproven:
        return advice_parts.ONLY_LOSSY
    if best.samples_to_target == math.inf:
        return "Everything here missed the target, so the order is by predicted rate alone."
    text = f"Try {name} first, for about {figure(best.rate)} samples/s."
    rates = [choice.rate for choice in others if choice.prediction.fits and not choice.is_unproven]
    if any(abs(rate / best.rate - 1) < USUAL_ERROR for rate in rates):
        text += " Another choice is too close for a prediction to tell them apart, so run both."
    return text


def _table_rows(
    ranking: Ranking, run: StoredRun, evidence: Evidence | None
) -> list[dict[str, Cell]]:
    """The figures that it is ranked by come first, so that a narrow screen shows them."""

    def measured(choice: Choice, measure: str) -> Number | None:
        row = evidence.measured(choice, measure) if evidence else None
        return figure(row.value) if row else None

    samples_per_epoch = _task_of(run).data.train
    shows_nodes = ranking.profile.measured.node_capacity > 1
    rows = []
    choices = evidence.in_order(ranking.choices) if evidence else ranking.choices
    for place, choice in enumerate(choices, 1):
        config, prediction, cuts = choice.config, choice.prediction, choice.mesh.cuts
        name = name_of(choice.variant)
        epoch_seconds = samples_per_epoch / choice.rate
        efficiency = choice.rate / ranking.baseline_rate / config.workers
        row: dict[str, Cell] = {
            "rank": place,
            "implementation": f"{name}*" if choice.is_stale else name,
            "workers": config.workers,
            "measured seconds to target": measured(choice, TIME_TO_TARGET),
            "seconds to target": None,
            "measured samples/s": measured(choice, RATE),
            "samples/s": advice_parts.rate_with_range(config, prediction),
            "nodes": config.nodes if shows_nodes else None,
            "layout": _layout_as_typed(choice.mesh) if config.layout else None,
            "cuts": ",".join(map(str, cuts)) if len(cuts) <= MOST_CUTS_SHOWN else None,
            "micro-batches": config.microbatches,
            "batch": config.global_batch,
            "MiB per worker": predicted(
                with_interval(
                    (prediction.memory_bytes / 2**20, *prediction.memory_range.times(2**-20))
                )
            ),
            "efficiency": predicted(percentage(efficiency)),
            "limited by": prediction.limit if prediction.fits else "memory: unlikely to fit",
            "device-hours per epoch": _device_hours(config.workers, epoch_seconds),
            "device-hours to target": None,
        }
        if choice.samples_to_target == math.inf:
            row["seconds to target"] = "missed"
        elif choice.samples_to_target:
            seconds = choice.samples_to_target / choice.rate
            row["seconds to target"] = predicted(figure(seconds))
            row["device-hours to target"] = _device_hours(config.workers, seconds)
        rows.append(row)
    return rows


def _device_hours(workers: int, seconds: float) -> Number | None:
    return predicted(figure(workers * seconds / 3600))


def _layout_as_typed(mesh: Mesh) -> str:
    """The value that a study's `layout` would have."""
    return "straight" if mesh.stages > 2 and max(mesh.replicas) == 1 else mesh.name


# The notes below the table.


def _source_note(profile: Profile, run: StoredRun) -> str:
    measured, device = profile.measured, run.config.device
    facts = [f"{device} workers, {measured.node_capacity} per node"]
    for kind, place in _LINK_WORDS.items():
        if kind == "between" and profile.bandwidth:
            facts.append(f"a supposed {advice_parts.bit_rate(profile.bandwidth)} {place}")
        elif any(timing.kind == kind for timing in profile.given_links):
            facts.append(f"the links that were given {place}")
        elif link := measured.links.get(kind):
            facts.append(f"{advice_parts.bit_rate(1 / link['exchange'].seconds_per_byte)} {place}")
    errors = "the errors of most runs on two CPU workers"
    if device == "cuda":
        errors = "the errors of eight in ten published runs on GPUs"
    return (
        f"~ Predicted, not measured, from a short profile on {_current_site(run)}: "
        f"{'; '.join(facts)}. The ranges in brackets cover {errors}."
    )


def _link_notes(ranking: Ranking, run: StoredRun) -> Iterator[str]:
    profile = ranking.profile
    if profile.bandwidth:
        rows = [
            advice_parts.LinkEffect(
                f"{name_of(it.variant)} on {it.config.workers}",
                it.config.nodes,
                it.rate,
                it.rate_on_slow_links,
            )
            for it in ranking.choices
            if it.prediction.fits and not it.is_unproven
        ]
        share = profile.bandwidth_share(run.config.device)
        yield from advice_parts.link_notes(rows, profile.bandwidth, share)


def _order_notes(choices: list[Choice], evidence: Evidence | None) -> Iterator[str]:
    is_by_time = any(choice.samples_to_target for choice in choices)
    if evidence and any(map(evidence.has_tried, choices)):
        is_by_time = evidence.answer.measure == TIME_TO_TARGET
        yield (
            "A row that was run is placed by its measurement, and comes last if the answer leaves "
            "it out."
        )
    if is_by_time:
        yield (
            "The order is by time to the target. To predict that, the samples that this study's "
            "runs needed are taken at the predicted rate. A row without such runs is assumed to "
            "need the fewest."
        )


def _learning_notes(choices: list[Choice], run: StoredRun, question: Question) -> Iterator[str]:
    """Why the fastest choice may not be the one that learns soonest."""
    stale = [choice for choice in choices if choice.is_stale]
    if any(not choice.samples_to_target for choice in stale):
        yield (
            "* Computes gradients with stale weights, so it may need more steps than the others to "
            "learn as well. A study with a `target` measures that."
        )
    elif stale:
        yield "* Computes gradients with stale weights, so it may need more steps."
    if any(choice.is_unproven for choice in choices):
        yield advice_parts.LOSSY_COMES_LAST
    batch_size = run.config.batch_size
    if any(choice.config.global_batch > batch_size for choice in choices):
        if run.config.scaling == "strong" and not question.scaling:
            growth = f"Where {batch_size:,} samples are too few to share, each worker adds a batch"
        else:
            growth = "Each worker adds a batch"
        yield f"{growth} of its own. A larger batch may need more epochs."


def _profile_notes(profile: Profile, run: StoredRun) -> Iterator[str]:
    """What the profile could not measure."""
    measured = profile.measured
    if profile.layer_count == 1:
        yield "The model cannot be cut into layers, so no overlap or saving within it is counted."
    if not measured.steps.alone:
        yield "The whole model did not fit on one worker, so its layers were only timed one by one."
    if measured.oversubscribed:
        yield "The profile's workers had too few cores, which slowed its links."
    if run.config.data_label not in measured.input_seconds:
        yield "The profile has not timed reading this data, so that is left out."


def _unpredicted_notes(ranking: Ranking, run: StoredRun, public: bool) -> Iterator[str]:
    names_by_reason = defaultdict(list)
    for entry in ranking.unpredicted:
        names_by_reason[entry.reason].append(f"{name_of(entry.variant)} on {entry.workers}")
    for reason, names in names_by_reason.items():
        # A reason may quote the error of another package's cost model.
        shown = public_message(reason, run) if public else _ABSOLUTE_PATH.sub("...", reason)
        yield f"No prediction for {', '.join(names)}: {shown}."
