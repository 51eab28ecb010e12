"""answer.json, for other programs. docs/answer.md explains its fields."""

from collections.abc import Sequence
from pathlib import Path

from ddlbench.analysis import answer_text
from ddlbench.analysis.answer import Answer
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.statistics import Estimate
from ddlbench.core import documents, records
from ddlbench.core.compression import method_of
from ddlbench.core.lossy import has_lossy_outputs
from ddlbench.core.records import Record
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.own_keys import changes


def save(answers: Sequence[Answer], study: Path) -> None:
    text = records.dumps({"answers": [_record(answer) for answer in answers]}, indent=1)
    documents.save_if_possible(documents.answer(study), text)


def _record(answer: Answer) -> Record:
    run, best, nearest = answer.run, answer.recommended, answer.nearest_rival
    return {
        "workload": answer.title,
        "model": run.model,
        "dataset": run.dataset,
        "phase": run.config.phase,
        "verdict": answer.verdict,
        **_names(best.first_run if best else None),
        "settings": _settings(best.first_run) if best else None,
        "ranked_by": answer.measure,
        "margin": answer.repeating.margin,
        "lead": {**_names(nearest[0].first_run), **_bounds(nearest[1].ratio)} if nearest else None,
        "repeats_needed": answer.repeats_needed,
        "learning": _learning(answer),
        "ranking": _ranking(answer),
        "left_out": [{**_names(entry.run), "reason": entry.reason} for entry in answer.left_out],
        "text": answer_text.sentences(answer),
    }


def _names(run: StoredRun | None) -> Record:
    return {
        "implementation": run.config.implementation if run else None,
        "workers": run.config.workers if run else None,
        "config_id": run.config.id if run else None,
        **(_losses(run) if run else {}),
    }


def _losses(run: StoredRun) -> Record:
    """A configuration that loses nothing has none of these fields."""
    if run.is_lossy:
        return {"compression": method_of(run.config), "lossy": True}
    if has_lossy_outputs(run.config):
        return {"precision": run.config.precision, "lossy": True}
    return {}


def _settings(run: StoredRun) -> Record | None:
    return changes(run.config) if run.config.implementation in IMPLEMENTATIONS else None


def _bounds(estimate: Estimate) -> Record:
    return estimate._asdict()


def _learning(answer: Answer) -> Record | None:
    if (compared := answer.learning) is None:
        return None
    return {
        "verdict": compared.verdict,
        "metric": answer.run.metric,
        "score": compared.score.value,
        "reference": {**_names(compared.reference.first_run), "score": compared.reference.value},
        "difference": _bounds(compared.difference) if compared.difference else None,
    }


def _ranking(answer: Answer) -> list[Record]:
    if answer.decision is None:
        return []
    ranking = []
    for index in answer.decision.order:
        row, lead = answer.contenders[index], answer.decision.leads.get(index)
        ranking.append(
            {
                **_names(row.first_run),
                "name": row.label.name,
                "value": row.value,
                "low": row.low,
                "high": row.high,
                "planned": row.planned,
                "finished": row.finished,
                "leaders_lead": _bounds(lead.ratio) if lead else None,
                "leaders_verdict": lead.verdict if lead else None,
            }
        )
    return ranking
