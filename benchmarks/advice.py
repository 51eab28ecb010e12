"""How near predictions come to runs on the lab cluster, and how good the advice is.

python benchmarks/advice.py run DIR      as root; runs what DIR lacks, which may be the reference's
python benchmarks/advice.py judge DIR
"""

import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median, stdev

import numpy as np
from links import on_each_link, run_on

from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import predict
from ddlbench.analysis import advice, predicted, statistics
from ddlbench.analysis.predicted import Pair
from ddlbench.analysis.sections import Analysis

#: No run of this model was made until the arithmetic was settled.
HELD_OUT = ("models=resnet18", "batch_size=8", "warmup_steps=2", "steps=8")
OTHERS = "implementations=pipedream-flush,pipedream-2bw,fsdp,deepspeed,allreduce"


def run(out: Path) -> None:
    on_each_link(out, "")
    run_on("1gbit", "reference", out / "others", OTHERS, "repeats=1", "memory_run=true")
    on_each_link(out, "held-out-", *HELD_OUT)


def judge(out: Path) -> None:
    studies = [Analysis(plan.parent) for plan in sorted(out.glob("*/plan.json"))]
    studies = [study for study in studies if study.runs[0]["steps"]]
    pairs = [pair for study in studies for pair in predicted.pairs(study.workloads)]
    main = [pair for pair in pairs if pair.pool["study"] != "others"]
    _errors("all (targets: 10% and 15%)", main)
    for key in ("model", "site", "implementation"):
        among = pairs if key == "implementation" else main
        for value in dict.fromkeys(pair.pool[key] for pair in among):
            _errors(value, [pair for pair in among if pair.pool[key] == value])
    noise = [stdev(np.log(pair.pool.rates)) for pair in main]
    print(f"noise: a repeat's standard deviation is {_spread(noise)}")
    print(f"memory above the libraries' own: {_spread(map(_above_base, main))}")
    supposed = [_from_unshaped(pair, main) for pair in main if pair.pool["site"] != "lab"]
    print(f"step time from the unshaped profile and --bandwidth: {_spread(supposed)}")
    cases = [
        case for study in studies if study.runs[0]["study"] != "others" for case in _cases(study)
    ]
    near, tied = map(sum, zip(*cases, strict=True))
    print(
        f"advice: of {len(cases)} cases, {near} are within 5% of the best, and {tied} that or tied"
    )
    command = ["advise", str(out / "others"), "--workers=256", "--bandwidth=25Gbit"]
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ddlbench", *command], capture_output=True, check=True)
    print(f"advise for 256 workers: {time.perf_counter() - began:.1f} s; target 5 s")


def _spread(errors: Iterable[float | None]) -> str:
    sizes = [abs(error) for error in errors if error is not None]
    if not sizes:
        return "not measured"
    return f"{median(sizes):.1%} (at most {max(sizes):.1%}, of {len(sizes)})"


def _errors(name: str, pairs: list[Pair]) -> None:
    times, memory = (_spread(getattr(p, f"{k}_error") for p in pairs) for k in ("time", "memory"))
    print(f"{name}: step time {times}; memory {memory}")


def _profile(pair: Pair) -> Profile:
    profile = Profile.load(pair.pool["folder"].parents[1] / pair.pool["spec"].profile_path)
    assert profile
    return profile


def _above_base(pair: Pair) -> float | None:
    base = _profile(pair).measured.base_bytes
    peak = pair.pool.peak_bytes
    return peak and (pair.prediction.memory_bytes - base) / (peak - base) - 1


def _from_unshaped(pair: Pair, pairs: list[Pair]) -> float:
    pool = pair.pool
    other = next(p for p in pairs if (p.pool["site"], p.pool["model"]) == ("lab", pool["model"]))
    rate = advice.question(bandwidth=pool["site"].removeprefix("lab-")).bandwidth
    found = predict(_profile(other).with_bandwidth(rate), pool["spec"].config, pool.layout)
    assert pool.rate
    return found.seconds * pool.rate.value / pool["global_batch"] - 1


def _cases(study: Analysis) -> Iterable[tuple[bool, bool]]:
    """Whether the first of the advice came within 5% of the best, and whether that or a tie."""
    for entry in advice.rankings(study.stored_runs, advice.question()):
        assert entry.ranking
        title = entry.title
        pools = next(w.ranked for w in study.workloads if w["model"] == entry.runs[0].model)
        first = entry.ranking.choices[0]
        advised = next((pool for pool in pools if pool["config_id"] == first.config.id), None)
        if not (advised and first.as_studied):
            print(f"  {title}: {advice.name_of(first.variant)} is advised, but was not run so")
            yield False, False
            continue
        share = statistics.ratio(advised.rates, pools[0].rates).value
        is_tied = statistics.p_value(advised.rates, pools[0].rates) > 1 - statistics.LEVEL
        print(f"  {title}, {advised['site']}: {advised.name} has {share:.2f} of {pools[0].name}")
        yield share >= 0.95, share >= 0.95 or is_tied


if __name__ == "__main__":
    {"run": run, "judge": judge}[sys.argv[1]](Path(sys.argv[2]))
