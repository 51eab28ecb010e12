"""A comparison as lines for a terminal: a table for each configuration, and then what failed."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from ddlbench.analysis.compare import Comparison
from ddlbench.analysis.compare.judgement import INCONCLUSIVE, REGRESSION, Judgement, worst
from ddlbench.analysis.labels import counted

WIDTH = 80
_HEADINGS = ("", "old", "new", "change")


def lines(comparison: Comparison) -> Iterator[str]:
    for name, judgements in comparison.judgements.items():
        yield from _wrapped(f"{name}: {worst(judgements)}")
        yield from _table([judgement for judgement in judgements if judgement.old])
        yield from _reasons(judgements)
        for caution in comparison.cautions[name]:
            yield from _wrapped(f"caution: {caution}", indent=2)
        yield ""
    yield from _wrapped(
        "A change is new / old, or for a score new - old, with its 95% interval. "
        f"A loss of {100 * comparison.threshold:g}% in speed, and of "
        f"{100 * comparison.quality_threshold:g}% of a score, is tolerated.",
        hanging_indent=0,
    )
    if comparison.changes:
        yield "Changed:"
        for change in comparison.changes:
            yield from _wrapped(change, indent=2)
    else:
        yield "No change of software or hardware is recorded."
    if count := comparison.unmatched:
        yield f"Only in the new study, and not judged: {counted(count, 'configuration')}."
    yield ""
    yield from _summary(comparison)


def _table(judgements: list[Judgement]) -> Iterator[str]:
    if not judgements:
        return
    rows = [(it.measure, it.old or "", it.new or "", it.change or "") for it in judgements]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    for measure, old, new, change in (_HEADINGS, *rows):
        line = f"  {measure:{widths[0]}}  {old:>{widths[1]}}  {new:>{widths[2]}}  {change}".rstrip()
        yield from [line] if len(line) <= WIDTH else _wrapped(line.strip(), indent=2)


def _reasons(judgements: list[Judgement]) -> Iterator[str]:
    """The measures that did not pass, the worst first. Those with one reason share a line."""
    needed = [it.repeats for it in judgements if it.repeats]
    if len(set(needed)) > 1:
        together = f"each needs {min(needed)} to {max(needed)} repeats in both studies"
        judgements = [it.inconclusive(together) if it.repeats else it for it in judgements]
    for verdict in (REGRESSION, INCONCLUSIVE):
        by_reason: dict[str | None, list[str]] = {}
        for judgement in judgements:
            if judgement.verdict == verdict:
                by_reason.setdefault(judgement.why, []).append(_without_unit(judgement))
        for why, measures in by_reason.items():
            yield from _wrapped(f"{verdict}: {', '.join(measures)}: {why}", indent=2)


def _summary(comparison: Comparison) -> Iterator[str]:
    """A long table scrolls away, so the regressions are named again at the end."""
    for name, judgements in comparison.judgements.items():
        measures = [_without_unit(it) for it in judgements if it.verdict == REGRESSION]
        if measures:
            yield from _wrapped(f"Regression in {', '.join(dict.fromkeys(measures))}: {name}")
    verdicts = comparison.verdicts
    tally = ", ".join(f"{count:,} {verdict}" for verdict, count in Counter(verdicts).items())
    yield f"{counted(len(verdicts), 'configuration')}: {tally}."


def _without_unit(judgement: Judgement) -> str:
    return judgement.measure.partition(", ")[0]


def _wrapped(text: str, indent: int = 0, hanging_indent: int = 4) -> list[str]:
    """Lines after the first are indented by `hanging_indent` more."""
    return textwrap.wrap(
        text,
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging_indent),
        break_on_hyphens=False,
    )
