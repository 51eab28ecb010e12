"""The parts of the analysis. Each is a list of things to show, and is empty if it has nothing."""

from pathlib import Path
from typing import Any

from ddlbench import records
from ddlbench.analysis import nodes, results, statistics
from ddlbench.analysis.outcomes import problems, tally
from ddlbench.analysis.summary import Pool, Workload, clipped, workloads
from ddlbench.analysis.tables import Table, Text, figure, mebibytes, with_interval
from ddlbench.records import Record

Section = list[Any]
_INTERVALS = "Geometric means of the repeats, with 95% intervals."


class Analysis:
    def __init__(self, *studies: str | Path) -> None:
        self.studies = [Path(study).expanduser() for study in studies]
        self.runs = results.rows(*studies)
        self.workloads = workloads(self.runs)
        self._tasks = {
            (spec.id, outcome.get("ended_at")): (path, spec, outcome)
            for study in studies
            for path, spec, outcome in results.tasks(study)
        }

    def findings(self) -> Section:
        parts: Section = [Text(tally(self.runs) + ".")]
        if rates := nodes.node_rates(self.runs):
            parts.append(Text(nodes.finding(rates)))
        for workload in self.workloads:
            parts += [Text(workload.title, "h3"), Text(_finding(workload)), _figures(workload)]
        return parts

    def throughput(self) -> Section:
        from ddlbench.analysis import charts

        parts = []
        for workload in self.workloads:
            if rows := [charts.point(pool, pool.rate) for pool in workload.pools if pool.rate]:
                note = " Points that are not joined get no scaling verdict." * any(
                    r["note"] for r in rows
                )
                title = f"Throughput: {workload.title}"
                parts.append(
                    charts.against_workers(rows, title, _INTERVALS + note, "samples a second")
                )
        return parts

    def speed_up(self) -> Section:
        from ddlbench.analysis import charts

        parts = []
        for workload in self.workloads:
            pools = [pool for pool in workload.pools if pool.speed_up]
            if len(pools) > 1:
                rows = [charts.point(pool, pool.speed_up) for pool in pools if pool.speed_up]
                ideal = workload.baseline.startswith("pytorch")
                title = f"Speed-up, {workload['scaling']} scaling: {workload.title}"
                subtitle = (
                    f"Against {workload.baseline}, with 95% intervals."
                    + " The dashed line is ideal." * ideal
                )
                parts.append(
                    charts.against_workers(rows, title, subtitle, "speed-up (times)", ideal)
                )
        return parts

    def learning(self) -> Section:
        from ddlbench.analysis import charts

        parts = []
        for workload in self.workloads:
            if rows := [
                charts.point(p, e, **at) for p in workload.pools for e, at in self._curve(p)
            ]:
                parts.append(charts.curves(rows, workload))
        return parts

    def pipelines(self) -> Section:
        from ddlbench.analysis import charts

        parts: Section = []
        for workload in self.workloads:
            if rows := [row for pool in workload.pools for row in self._stage_rows(pool)]:
                parts += [Text(workload.title, "h3"), Table(rows)]
        for study in self.studies:
            for _, spec, outcome in results.tasks(study, "traces"):
                pools = [
                    (w, p)
                    for w in self.workloads
                    for p in w.pools
                    if p["config_id"] == spec.config.id
                ]
                if outcome.get("timeline") and pools:
                    title = f"Timeline: {pools[0][1].name}, {pools[0][0].title}"
                    subtitle = (
                        f"Layout {outcome['layout']}. From a separate run; numbers are batches."
                    )
                    parts.append(charts.timeline(outcome["timeline"], title, subtitle))
        return parts

    def verification(self) -> Section:
        verdicts = [verdict for study in self.studies for verdict in results.verdicts(study)]
        rows = []
        for name in dict.fromkeys(run["implementation"] for run in self.runs):
            own = [verdict for verdict in verdicts if verdict["implementation"] == name]
            rows += [verdict_row(verdict) for verdict in own or [{"implementation": name}]]
        return [Table(rows)] if rows else []

    def problems(self) -> Section:
        return [problems(self.runs)] if any(run["status"] != "ok" for run in self.runs) else []

    def setting(self) -> Section:
        """What was trained, on what."""
        found = {outcome.get("platform_id"): outcome for _, _, outcome in self._tasks.values()}
        parts: Section = []
        for platform in filter(None, found):
            outcomes = [o for _, _, o in self._tasks.values() if o.get("platform_id") == platform]
            facts = {(k, v) for outcome in outcomes for k, v in outcome["environment"].items() if v}
            parts.append(
                Text(
                    f"Platform {platform}: " + "; ".join(f"{k} {v}" for k, v in sorted(facts)) + "."
                )
            )
        notes = {
            f"{s.config.dataset}: {n}." for _, s, _ in self._tasks.values() for n in s.data.notes
        }
        keys = "device threads precision scaling batch_size steps epochs lr schedule parameters"
        rows = [
            {"workload": w.title} | {k.replace("_", " "): w[k] for k in keys.split()}
            for w in self.workloads
        ]
        return [*([Table(rows)] if rows else []), *map(Text, sorted(notes)), *parts]

    def save(self) -> None:
        """Write results.csv, if this is the analysis of one study and its folder can be written."""
        if len(self.studies) == 1:
            try:
                records.write_text(self.studies[0] / "results.csv", results.to_csv(self.runs))
            except OSError as error:
                print(f"results.csv was not written: {error.strerror}")

    def _curve(self, pool: Pool) -> list[tuple[statistics.Estimate, Record]]:
        """The mean of the repeats at each evaluation that all of them reached."""
        paths = [self._tasks[run["run_id"], run["ended_at"]][0] for run in pool.runs]
        curve = []
        for points in zip(
            *(records.read_lines(path / "metrics.jsonl") for path in paths), strict=False
        ):
            if all(point.get("score") is not None for point in points):
                score = clipped(
                    statistics.mean([point["score"] for point in points]), pool["metric"]
                )
                seconds = statistics.mean([point["seconds"] for point in points]).value
                curve.append((score, {"seconds": seconds, "epoch": points[0]["epoch"]}))
        return curve

    def _stage_rows(self, pool: Pool) -> list[Record]:
        outcomes = [self._tasks[run["run_id"], run["ended_at"]][2] for run in pool.runs]
        outcomes = [o for o in outcomes if "stages" in o and o["layout"] == pool["layout"]]
        seconds = sum(outcome["timed_seconds"] for outcome in outcomes)
        steps = sum(outcome["samples"] for outcome in outcomes) / pool["global_batch"]
        rows = []
        for same in zip(*(outcome["stages"] for outcome in outcomes), strict=True):
            stage, peaks = same[0]["stage"], [s["peak_memory_bytes"] for s in same]
            rows.append(
                {
                    "pipeline": pool.name if stage == 0 else None,
                    "layout": pool["layout"] if stage == 0 else None,
                    "stage": stage,
                    "from layer": [0, *outcomes[0]["cuts"]][stage],
                    "busy": f"{sum(s['busy_seconds'] for s in same) / seconds:.0%}",
                    "idle": f"{sum(s['idle_seconds'] for s in same) / seconds:.0%}",
                    "MiB sent a step": mebibytes(sum(s["sent_bytes"] for s in same) / steps),
                    f"peak {pool['memory_kind']} MiB": None
                    if None in peaks
                    else mebibytes(max(peaks)),
                }
            )
        return rows if pool["workers"] > 1 else []


def verdict_row(verdict: Record) -> Record:
    words = {True: "verified", False: "failed", None: "not verified"}
    error = verdict.get("error")
    return {
        **{key: verdict.get(key) for key in ("implementation", "model", "workers", "layout")},
        "verdict": words[verdict.get("verified")],
        "steps": verdict.get("steps"),
        "largest error": None if error is None else f"{error:.0e}",
        "reason": verdict.get("reason"),
    }


def _figures(workload: Workload) -> Table:
    rows, metric = [], workload["metric"]
    for pool in workload.pools:
        reached = f"{len(pool.values('seconds_to_target'))} of {len(pool.runs)} reached"
        diverged = sum(run["status"] == "diverged" for run in pool.runs)
        notes = [pool.caveat, diverged and f"{diverged} diverged"]
        rows.append(
            {
                "implementation": pool.series,
                "workers": pool["workers"],
                "runs": len(pool.runs),
                "samples/s": with_interval(pool.rate),
                "speed-up": with_interval(pool.speed_up),
                f"final {metric}": with_interval(pool.score, percent=metric == "accuracy"),
                "seconds to target": None
                if pool["target"] is None
                else with_interval(pool.seconds_to_target) or reached,
                "note": "; ".join(note for note in notes if note),
            }
        )
    return Table(rows)


def _finding(workload: Workload) -> str:
    if not workload.ranked:
        return "No run can be ranked."
    best, *others = workload.ranked
    rate = f"{figure(statistics.geometric_mean(best.rates).value)} samples a second"
    if not others:
        return f"{best.name} trains at {rate}. There is nothing to rank it against."
    highest = f"The highest rate is {rate}, by {best.name}"
    if len(best.rates) < 2:
        return f"{highest}; one repeat cannot name a winner."
    tied = workload.tied_with_fastest()
    if not tied:
        lead = with_interval(statistics.ratio(best.rates, others[0].rates))
        return f"Fastest is {best.name}, at {rate}: {lead} times the rate of {others[0].name}."
    names = (
        "any of the others" if len(tied) == len(others) > 1 else " or ".join(p.name for p in tied)
    )
    test = f" (Welch's test, corrected for {len(others)} comparisons)" * (len(others) > 1)
    return f"{highest}, but the repeats cannot separate it from {names}{test}."
