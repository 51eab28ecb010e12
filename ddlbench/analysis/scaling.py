"""The charts with one figure for each configuration: rates, speed-ups, memory and cost."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ddlbench.analysis import charts
from ddlbench.analysis.figures import Figure
from ddlbench.analysis.statistics import Estimate
from ddlbench.analysis.summary import Pool, Workload
from ddlbench.analysis.tables import group
from ddlbench.core.records import Record

_MEANS = "Geometric means of the repeats, with 95% intervals."
Measure = Callable[[Pool], Estimate | None]


def about(workload: Workload, panel: str = "", without: str = "") -> Record:
    heading = "\n".join(filter(None, [workload.heading(without), panel]))
    return {"model": workload["model"], "dataset": workload.dataset, "panel": heading}


def series(workload: Workload, pool: Pool, without: str = "") -> Record:
    name = ", ".join(filter(None, [pool.name, workload.origin]))
    own = {"series": pool.series(without, workload.origin), "name": name, "repeats": len(pool.runs)}
    return own | {"implementation": pool["implementation"]}


def rounded(value: float) -> float:
    return float(f"{value:.5g}")


def point(workload: Workload, pool: Pool, estimate: Estimate, without: str = "") -> Record:
    figures = {key: rounded(value) for key, value in estimate._asdict().items()}
    return (
        series(workload, pool, without)
        | figures
        | {"x": pool["workers"], "note": pool.caveat or ""}
    )


def _rows(
    workload: Workload,
    measure: Measure,
    panel: str = "",
    ideal: Callable[[Pool], float] | None = None,
) -> list[Record]:
    found = [(pool, estimate) for pool in workload.pools if (estimate := measure(pool))]
    rows = [point(workload, pool, estimate) for pool, estimate in found]
    fair = [pool for pool, _ in found if pool.base]
    # There is one ideal line only if all are measured from the same size.
    if ideal and len({pool.base["workers"] for pool in fair if pool.base}) == 1:
        line = {pool["workers"]: ideal(pool) for pool in fair}
        rows += [
            {"x": x, "value": y, "origin": workload.origin}
            for x, y in line.items()
            if len(line) > 1
        ]
    return [about(workload, panel) | row for row in rows]


def _notes(rows: list[Record], first: str = _MEANS) -> str:
    notes = [
        "The dashed line is ideal scaling." * any("series" not in row for row in rows),
        "Points that no line joins get no scaling verdict." * any(row.get("note") for row in rows),
    ]
    return "\n".join(filter(None, [first, " ".join(notes).strip()]))


def throughput(workloads: list[Workload]) -> Iterator[Figure]:
    def ideal(pool: Pool) -> float:
        return rounded(pool.base.rate.value * pool.ideal) if pool.base and pool.base.rate else 0

    rows = [
        row
        for w in workloads
        for row in _rows(
            w, lambda p: p.rate, f"{w['scaling']} scaling", ideal if w.baselines else None
        )
    ]
    if rows:
        yield charts.points(rows, "Throughput against workers", _notes(rows), "samples a second")


def speed_up(workloads: list[Workload]) -> Iterator[Figure]:
    compared = [w for w in workloads if any(pool.base is not pool for pool in w.ranked)]
    measures: dict[str, tuple[str, Measure, Callable[[Pool], float]]] = {
        "Speed-up": ("speed-up (times)", lambda p: p.speed_up, lambda p: p.ideal),
        "Efficiency": (
            "speed-up over ideal (%)",
            lambda p: p.efficiency and p.efficiency.times(100),
            lambda p: 100,
        ),
    }
    for title, (axis, measure, ideal) in measures.items() if compared else ():
        rows = [
            row
            for w in compared
            for row in _rows(w, measure, f"{w['scaling']} scaling, against {w.baseline}", ideal)
        ]
        yield charts.points(rows, f"{title} against workers", _notes(rows), axis)


def to_target(workloads: list[Workload]) -> Iterator[Figure]:
    reached = [w for w in workloads if any(pool.times for pool in w.pools)]
    if rows := [r for w in reached for r in _rows(w, lambda p: p.across_all("seconds_to_target"))]:
        notes = _notes(rows, f"{_MEANS} One that missed the target in any repeat is left out.")
        yield charts.points(rows, "Time to the target", notes, "training time (s)")
    rows = [
        row
        for w in reached
        if any(pool.target_speed_up and pool.base is not pool for pool in w.pools)
        for panel, measure in (
            (f"in time to the target, {w['scaling']} scaling", lambda p: p.target_speed_up),
            (f"in throughput, {w['scaling']} scaling", lambda p: p.speed_up),
        )
        for row in _rows(w, measure, panel, lambda p: p.ideal)
    ]
    if rows:
        title = "Does a higher rate reach the target sooner?"
        baselines = ", or else ".join(sorted({w.baseline for w in reached}, reverse=True))
        notes = _notes(rows, f"Against {baselines}, with 95% intervals.")
        yield charts.points(rows, title, notes, "speed-up (times)", columns=2)


def sweeps(workloads: list[Workload]) -> Iterator[Figure]:
    for key, words in (("batch_size", "batch size"), ("microbatches", "micro-batches")):
        rows = [
            about(w, f"{pool['workers']} worker{'s' * (pool['workers'] > 1)}", without=key)
            | point(w, pool, pool.rate, without=key)
            | {"x": pool["global_batch" if key == "batch_size" else key]}
            for w in workloads
            for pool in sorted(w.pools, key=lambda pool: pool["workers"])
            if pool.rate and key in (w.settings | pool.settings)
        ]
        lines = group(rows, lambda row: (row["panel"], row["series"]))
        if rows := [row for line in lines if len(line) > 1 for row in line]:
            x = "global batch (samples)" if key == "batch_size" else "micro-batches a batch"
            yield charts.points(
                rows, f"Throughput against {words}", _notes(rows), "samples a second", x
            )


def latency(workloads: list[Workload]) -> Iterator[Figure]:
    rows = []
    for key, words in (("p50", "median"), ("p95", "95th percentile"), ("p99", "99th percentile")):
        for workload in (w for w in workloads if w["phase"] == "inference"):
            own = {
                k: v for k, v in workload.settings.items() if k not in ("batch_size", "precision")
            }
            panel = about(replace(workload, settings=own), words)
            for pool in workload.pools:
                if seconds := pool.across_all(f"latency_{key}_seconds"):
                    name = ", ".join(
                        filter(None, [pool.name, workload["precision"], workload.origin])
                    )
                    rows.append(
                        panel
                        | point(workload, pool, seconds.times(1000))
                        | {
                            "series": name,
                            "name": name,
                            "x": -(-pool["global_batch"] // pool["workers"]),
                        }
                    )
    if rows:
        title, x = "Latency against batch size and precision", "batch of one replica (samples)"
        yield charts.points(rows, title, _notes(rows), "latency (ms)", x, y_scale="log")


def memory(workloads: list[Workload]) -> Iterator[Figure]:
    def peak(pool: Pool) -> Estimate | None:
        return Estimate(pool.peak_bytes / 2**20) if pool.peak_bytes else None

    words = {
        "cuda": "allocated on the GPU",
        "cpu": "resident, in an untimed run, torch itself included",
    }
    if rows := [row for w in workloads for row in _rows(w, peak, words[w["device"]])]:
        notes = _notes(
            rows, "Of the largest worker. On the CPU, torchgpipe's is that of all its stages."
        )
        yield charts.points(rows, "Peak memory a worker", notes, "MiB")


def cost(workloads: list[Workload], prices: Callable[[Workload], Record]) -> Iterator[Figure]:
    def by_the_hour(price: float) -> Measure:
        def measure(pool: Pool) -> Estimate | None:
            seconds = pool.across_all("seconds_to_target")
            return seconds and seconds.times(pool["workers"] / 3600 * price)

        return measure

    def energy(pool: Pool) -> Estimate | None:
        joules = pool.across_all("joules_to_target")
        return joules and joules.times(1 / 3600)

    units: dict[str, list[Record]] = {}
    for workload in workloads:
        site = prices(workload)
        rates = {"device-hours": 1, site.get("currency") or "money": site.get("price")}
        rates["billing units"] = site.get("billing_units")
        measures = {unit: by_the_hour(rate) for unit, rate in rates.items() if rate}
        for unit, measure in (measures | {"watt-hours of the GPUs": energy}).items():
            units.setdefault(unit, []).extend(_rows(workload, measure))
    for unit, rows in units.items():
        if rows:
            notes = _notes(rows, f"{_MEANS} Training time only: no set-up, evaluation or queueing.")
            yield charts.points(rows, f"Cost to the target, in {unit}", notes, unit)
