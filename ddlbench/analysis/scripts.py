"""What has to be said about the runs of a user's script, which ddlbench only times."""

from collections.abc import Sequence

from ddlbench.analysis.estimates import EstimateRow
from ddlbench.analysis.labels import listed
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.statistics import geometric_mean
from ddlbench.analysis.tables import Cell, with_interval

NOT_OF_EQUAL_WORK = (
    "The script brings its own model, data and optimiser, so its runs are not of equal work. They "
    "are ranked only against each other. Its updates were not verified, and its learning was not "
    "measured."
)


def sentences(workload: ResultTables) -> list[str]:
    """How the samples were counted, wherever that is not simply as the study says."""
    names_by_note: dict[str, dict[str, None]] = {}
    for row in workload.configurations:
        for run in workload.repeats(row):
            if note := run.outcome.get("samples_note"):
                names_by_note.setdefault(note, {})[row.label.name] = None
    found = [f"For {listed(list(names))}, {note}." for note, names in names_by_note.items()]
    if len(set(_global_batches(workload.configurations))) > 1:
        found.append(
            "The global batch differs between the sizes, so a higher throughput need not mean "
            "that the script learns sooner."
        )
    return found


def cells(repeats: Sequence[StoredRun]) -> dict[str, Cell]:
    """What the table of figures adds for a script."""
    milliseconds = [1000 * run.outcome["step_seconds"] for run in repeats]
    first = repeats[0]
    is_assumed = first.outcome.get("samples_source") == "assumed"
    batch = first.global_batch
    return {
        "step ms": with_interval(geometric_mean(milliseconds)),
        "global batch": f"{batch:,} (assumed)" if is_assumed else batch,
    }


def kind_of_scaling(workload: ResultTables) -> str:
    """That of the batches which the script really took, whatever the study says."""
    rows = [row for row in workload.configurations if row.first_run.global_batch]
    batches = _global_batches(rows)
    if len({row.workers for row in rows}) < 2:
        return "one size"
    if len(set(batches)) == 1:
        return "strong scaling"
    shares = {batch / row.workers for batch, row in zip(batches, rows, strict=True)}
    return "weak scaling" if len(shares) == 1 else "a global batch that varies"


def _global_batches(rows: Sequence[EstimateRow]) -> list[int]:
    return [batch for row in rows if (batch := row.first_run.global_batch)]
