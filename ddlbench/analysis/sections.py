"""The parts of the analysis. Each is a list of things to show, and is empty if it has nothing.

The modules that draw are imported late: Altair takes seconds, and `run` prints only text.
"""

from pathlib import Path
from typing import Any

from ddlbench.analysis import (
    advice,
    findings,
    methods,
    network,
    nodes,
    outcomes,
    predicted,
    results,
)
from ddlbench.analysis import public as publicly
from ddlbench.analysis.nodes import NodeRate
from ddlbench.analysis.summary import (
    SETTING_KEYS,
    VARIANT_KEYS,
    Pool,
    Workload,
    bracketed,
    spelt,
    varying,
    workloads,
)
from ddlbench.analysis.tables import Table, Text, group, mebibytes
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.config import dataset_label
from ddlbench.core.records import Record

Section = list[Any]


class Analysis:
    def __init__(self, *studies: str | Path, public: bool = False) -> None:
        self.studies, self.public = results.names(*studies), public
        self.runs = [run | {"notes": run["spec"].data.notes} for run in results.launches(*studies)]
        self.stored_runs = results.stored_runs(*studies)
        specs = [run["spec"] for run in self.runs]
        self.verdicts: list[Any] = [
            verdict for study in self.studies for verdict in results.verdicts(study, specs)
        ]
        if public:
            names = {name: f"study-{n}" for n, name in enumerate(self.studies.values(), 1)}
            self.studies = {study: names[name] for study, name in self.studies.items()}
            self.runs = publicly.runs(self.runs, names)
            self.verdicts = [*map(publicly.verdict, self.verdicts)]
        everything = workloads(self.runs)
        self.workloads = [w for w in everything if w["phase"] != "collectives"]
        self._networks = [w for w in everything if w["phase"] == "collectives" and w.pools]
        self._finished = [workload for workload in self.workloads if workload.pools]

    def findings(self) -> Section:
        parts: Section = [Text(outcomes.tally(self.runs) + ".")]
        if not (self._finished or self._networks):
            parts.append(Text("No run has finished with a result, so there is nothing to compare."))
        for name, rates in self._node_rates().items():
            parts.append(Text(f"{name}: " * bool(name) + nodes.finding(rates)))
        for workload in self._finished:
            parts += [Text(workload.title, "h3"), *map(Text, findings.sentences(workload))]
        for workload in self._networks:
            parts += [Text(workload.title, "h3"), *map(Text, network.sentences(workload))]
        return parts

    def figures(self) -> Section:
        tables = [(w, findings.table(w)) for w in self._finished]
        tables += [(w, network.table(w)) for w in self._networks]
        return [part for w, table in tables for part in (Text(w.title, "h3"), table)]

    def collectives(self) -> Section:
        return [*network.figures(self._networks)]

    def scaling(self) -> Section:
        from ddlbench.analysis import scaling

        return [*scaling.throughput(self.workloads), *scaling.speed_up(self.workloads)]

    def learning(self) -> Section:
        from ddlbench.analysis import courses, scaling

        return [*courses.learning(self.workloads), *scaling.to_target(self.workloads)]

    def batches(self) -> Section:
        from ddlbench.analysis import scaling

        return [*scaling.sweeps(self.workloads), *scaling.latency(self.workloads)]

    def memory(self) -> Section:
        from ddlbench.analysis import scaling

        return [*scaling.memory(self.workloads)]

    def steps(self) -> Section:
        from ddlbench.analysis import courses

        return [*courses.breakdown(self.workloads), *courses.step_times(self.workloads)]

    def pipelines(self) -> Section:
        from ddlbench.analysis import courses

        several = len(self._finished) > 1
        rows = [
            row
            for w in self._finished
            for pool in w.pools
            for row in _stages(pool, w.title * several)
        ]
        tables = [Table(rows, "stages")] if rows else []
        return [*courses.timelines(self.workloads, list(self.studies)), *tables]

    def advice(self, workers: Any = None, bandwidth: Any = None, scaling: Any = None) -> Section:
        """For the study's own sizes and links, or for others: `advice([64, 256], "25Gbit")`."""
        return advice.sections(self.stored_runs, workers, bandwidth, scaling)

    def predictions(self) -> Section:
        return predicted.section(self._finished)

    def cost(self) -> Section:
        from ddlbench.analysis import scaling

        known = {
            name: folders.plan(study).get("prices", {}) for study, name in self.studies.items()
        }

        def prices(workload: Workload) -> Record:
            return known[workload["study"]].get(workload["site"], {})

        return [*scaling.cost(self.workloads, prices)]

    def nodes(self) -> Section:
        rows = [
            {"study": name, "node": rate.name, "runs": rate.runs, "failed": rate.failed or None}
            | {
                "of the median node's rate": rate.relative and f"{rate.relative:.1%}",
                "verdict": rate.verdict,
            }
            for name, rates in self._node_rates().items()
            for rate in rates
        ]
        return [Table(rows, "nodes")] if rows else []

    def _node_rates(self) -> dict[str, list[NodeRate]]:
        """For each study apart, by its name if there are several."""
        placed = group((run for run in self.runs if run["node"]), lambda run: run["study"])
        return {
            runs[0]["study"] * (len(self.studies) > 1): nodes.node_rates(runs) for runs in placed
        }

    def grid(self) -> Section:
        from ddlbench.analysis import charts

        rows = []
        for same in group(self.runs, lambda run: (run["model"], run["dataset"], run["synthetic"])):
            model = same[0]["model"]
            dataset = dataset_label(same[0]["dataset"], same[0]["synthetic"])
            sizes = group(same, lambda run: (run["implementation"], run["workers"]))
            for size in sizes:
                keys = varying(size, ["study", "node", *SETTING_KEYS, *VARIANT_KEYS])
                for run in size:
                    name = f"{run['implementation']} on {run['workers']}"
                    row = {"model": model, "dataset": dataset, "panel": f"{model} on {dataset}"}
                    row |= {
                        "name": bracketed(name, spelt({key: run[key] for key in keys})),
                        "x": run["repeat"],
                    }
                    rows.append(
                        row | {key: run[key] or "" for key in ("status", "reason", "run_id")}
                    )
        return (
            [charts.grid(rows, "Every planned run", "Point at a cell for its reason.")]
            if rows
            else []
        )

    def problems(self) -> Section:
        table = outcomes.problems(self.runs)
        return [table] if table.rows else []

    def verification(self) -> Section:
        rows = []
        for name in dict.fromkeys(
            r["implementation"] for r in self.runs if r["phase"] == "training"
        ):
            own = [verdict for verdict in self.verdicts if verdict["implementation"] == name]
            rows += [verdict_row(verdict) for verdict in own or [{"implementation": name}]]
        return [Table(rows, "verification")] if rows else []

    def methods(self) -> Section:
        files = {name: study / "study.yaml" for study, name in self.studies.items()}
        texts = {
            name: file.read_text(encoding="utf-8") for name, file in files.items() if file.exists()
        }
        if self.public:
            texts = {name: publicly.study_text(text) for name, text in texts.items()}
        return methods.section(self.runs, self._finished, texts)

    def save(self) -> None:
        """Write results.csv, if this is the analysis of one study and its folder can be written."""
        if len(self.studies) == 1 and not self.public:
            try:
                records.write_text(
                    next(iter(self.studies)) / "results.csv",
                    results.to_csv(results.rows_of(self.stored_runs)),
                )
            except OSError as error:
                print(f"results.csv was not written: {error.strerror}")


def verdict_row(verdict: Record) -> Record:
    words = {True: "verified", False: "failed", None: "not verified"}
    error = verdict.get("error")
    return {
        **{key: verdict.get(key) for key in ("implementation", "model", "workers", "layout")},
        "with": verdict.get("settings"),
        "verdict": words[verdict.get("verified")],
        "steps": verdict.get("steps"),
        "largest error": None if error is None else f"{error:.0e}",
        "limit": verdict.get("limit") and f"{verdict['limit']:.0e}",
        "reason": verdict.get("reason"),
    }


def _stages(pool: Pool, workload: str) -> list[Record]:
    runs = [r for r in pool.runs if "stages" in r["outcome"] and r["layout"] == pool["layout"]]
    seconds = sum(run["timed_seconds"] for run in runs)
    steps = sum(run["samples"] for run in runs) / pool["global_batch"]
    rows = []
    for same in zip(*(run["outcome"]["stages"] for run in runs), strict=True):
        stage, peaks = same[0]["stage"], [s["peak_memory_bytes"] for s in same]
        heading = {"workload": workload, "pipeline": pool.name, "layout": pool["layout"]}
        rows.append(
            {key: None if stage else value for key, value in heading.items()}
            | {
                "stage": stage,
                "from layer": [0, *runs[0]["outcome"]["cuts"]][stage],
                "busy": f"{sum(s['busy_seconds'] for s in same) / seconds:.0%}",
                "idle": f"{sum(s['idle_seconds'] for s in same) / seconds:.0%}",
                "MiB sent a step": mebibytes(sum(s["sent_bytes"] for s in same) / steps),
                f"peak {pool['memory_kind']} MiB": None if None in peaks else mebibytes(max(peaks)),
            }
        )
    return rows if pool["workers"] > 1 else []
