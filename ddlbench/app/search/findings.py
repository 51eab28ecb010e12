"""What a search has tried, and what it has not and why, in the form that search.json stores."""

from collections import defaultdict
from collections.abc import Sequence

from ddlbench.advisor.tuner import Entrant
from ddlbench.app.search.entrants import Contest, History
from ddlbench.core.config import Config, dataset_label
from ddlbench.core.search_record import NotTried, Tried, WorkloadSearch
from ddlbench.implementations.own_keys import changes
from ddlbench.study.search_space import OUT_OF_BUDGET, SearchPlan, workload_of

_AWAITED = "it is promising, and the search has not got to it yet"


def of(contests: Sequence[Contest], plan: SearchPlan, is_over: bool) -> list[WorkloadSearch]:
    """A workload that has nothing to search has an entry too, with the reasons."""
    configs = [task.config for task in plan.space] + [config for config, _ in plan.passed_over]
    firsts = list({repr(workload_of(config)): config for config in configs}.values())
    reason_if_promising = OUT_OF_BUDGET if is_over else _AWAITED
    searches = []
    for first in firsts:
        workload = workload_of(first)
        contest = next((it for it in contests if it.workload == workload), None)
        passed_over: list[tuple[Config, str, float | None]] = []
        tried = []
        for entrant in contest.templates if contest else []:
            assert contest
            if history := contest.histories.get(entrant):
                tried.append(_tried(entrant, history))
            else:
                reason = contest.tuner.why_not_tried(entrant) or reason_if_promising
                passed_over.append((entrant.config, reason, entrant.predicted_rate))
        passed_over += [
            (config, reason, None)
            for config, reason in plan.passed_over
            if workload_of(config) == workload
        ]
        alike = [it for it in firsts if (it.model, it.dataset) == (first.model, first.dataset)]
        search = WorkloadSearch(
            model=first.model,
            dataset=dataset_label(first.dataset, first.synthetic),
            settings={
                name: value
                for name, value in workload.items()
                if any(workload_of(it).get(name) != value for it in alike)
                and not name.endswith("fingerprint")
            },
            tried=sorted(tried, key=lambda it: -(it["trial_rate"] or 0)),
            not_tried=_grouped(passed_over),
            promising_left=sum(reason == reason_if_promising for _, reason, _ in passed_over),
        )
        searches.append(search)
    return searches


def _tried(entrant: Entrant, history: History) -> Tried:
    config = entrant.config
    settings = changes(config)
    if config.implementation == "mesh":
        settings.pop("layout", None)
    return Tried(
        implementation=config.implementation,
        workers=config.workers,
        settings=settings,
        predicted_rate=entrant.predicted_rate,
        trial_rate=history.trial[1].get("samples_per_second") if history.trial else None,
        is_finalist=bool(history.runs),
        problem=entrant.problem,
        reason=history.reason,
    )


def _grouped(passed_over: Sequence[tuple[Config, str, float | None]]) -> list[NotTried]:
    groups = defaultdict(list)
    for config, reason, rate in passed_over:
        groups[config.implementation, reason].append((config.workers, rate))
    return [
        NotTried(
            implementation=implementation,
            workers=sorted({workers for workers, _ in members}),
            count=len(members),
            reason=reason,
            best_predicted_rate=max((rate for _, rate in members if rate), default=None),
        )
        for (implementation, reason), members in groups.items()
    ]
