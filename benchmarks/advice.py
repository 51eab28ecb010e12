"""How near predictions come to runs on the lab cluster, and how good the advice is.

python benchmarks/advice.py run DIR      as root; runs what DIR lacks, which may be the reference's
python benchmarks/advice.py judge DIR
"""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median, stdev
from typing import NamedTuple

import numpy as np
from links import on_each_link, run_on

from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import predict
from ddlbench.analysis import advice, statistics
from ddlbench.analysis.estimates import RATE
from ddlbench.analysis.predictions import CheckedPrediction, check_predictions
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.sections import Analysis
from ddlbench.core import spelling
from ddlbench.core.tasks import RunTask

#: No run of this model was made until the arithmetic was settled.
HELD_OUT = ("models=resnet18", "batch_size=8", "warmup_steps=2", "steps=8")
#: This study has one repeat of the implementations that the reference study leaves out.
OTHERS = "others"
OTHER_IMPLEMENTATIONS = "implementations=pipedream-flush,pipedream-2bw,fsdp,deepspeed,allreduce"
#: The site whose link has no rate limit. The others are named as in lab-1gbit.
UNSHAPED_SITE = "lab"


class Case(NamedTuple):
    """How the first choice of the advice did in the runs."""

    is_within_5_percent: bool
    is_tied_with_best: bool


def run(out: Path) -> None:
    on_each_link(out, "")
    changes = (OTHER_IMPLEMENTATIONS, "repeats=1", "memory_run=true")
    run_on("1gbit", "reference", out / OTHERS, *changes)
    on_each_link(out, "held-out-", *HELD_OUT)


def judge(out: Path) -> None:
    studies = [Analysis(plan.parent) for plan in sorted(out.glob("*/plan.json"))]
    speed_studies = [study for study in studies if study.stored_runs[0].config.steps]
    _judge_predictions(speed_studies)

    main_studies = [study for study in speed_studies if study.stored_runs[0].study != OTHERS]
    cases = [case for study in main_studies for case in _cases(study)]
    near = sum(case.is_within_5_percent for case in cases)
    good = sum(case.is_within_5_percent or case.is_tied_with_best for case in cases)
    print(
        f"advice: of {len(cases)} cases, {near} are within 5% of the best, "
        f"and {good} are that or tied with it"
    )

    command = ["advise", str(out / OTHERS), "--workers=256", "--bandwidth=25Gbit"]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ddlbench", *command], capture_output=True, check=True)
    print(f"advise for 256 workers: {time.perf_counter() - start:.1f} s; target 5 s")


def _judge_predictions(studies: list[Analysis]) -> None:
    checks = [check for study in studies for check in check_predictions(study.tables.workloads)]
    main = [check for check in checks if check.rate.study != OTHERS]
    _print_errors("all (targets: 10% and 15%)", main)
    groups = defaultdict(list)
    for check in main:
        groups[check.rate.model].append(check)
    for check in main:
        groups[check.rate.first_run.site].append(check)
    for check in checks:
        groups[check.rate.implementation].append(check)
    for name, group in groups.items():
        _print_errors(name, group)

    deviations = [stdev(np.log(check.rate.observations)) for check in main]
    print(f"noise: a repeat's standard deviation is {_spread(deviations)}")
    print(f"memory above the libraries' own: {_spread(map(_error_above_libraries, main))}")
    shaped = [check for check in main if check.rate.first_run.site != UNSHAPED_SITE]
    errors = [_error_from_unshaped_profile(check, main) for check in shaped]
    print(f"step time from the unshaped profile and --bandwidth: {_spread(errors)}")


def _spread(errors: Iterable[float | None]) -> str:
    sizes = [abs(error) for error in errors if error is not None]
    if not sizes:
        return "not measured"
    return f"{median(sizes):.1%} (at most {max(sizes):.1%}, of {len(sizes)})"


def _print_errors(name: str, checks: list[CheckedPrediction]) -> None:
    step_time = _spread(check.time_error for check in checks)
    memory = _spread(check.memory_error for check in checks)
    print(f"{name}: step time {step_time}; memory {memory}")


def _profile_of(run: StoredRun) -> Profile:
    assert isinstance(run.task, RunTask)
    profile = Profile.load(run.study_folder / run.task.profile_path)
    assert profile
    return profile


def _error_above_libraries(check: CheckedPrediction) -> float | None:
    if not check.peak_bytes:
        return None
    libraries = _profile_of(check.rate.first_run).measured.base_bytes
    return (check.prediction.memory_bytes - libraries) / (check.peak_bytes - libraries) - 1


def _error_from_unshaped_profile(
    check: CheckedPrediction, checks: list[CheckedPrediction]
) -> float:
    """The error of the step time, had the run's link only been given as a bandwidth."""
    run = check.rate.first_run
    runs = [other.rate.first_run for other in checks]
    unshaped = next(
        other for other in runs if (other.site, other.model) == (UNSHAPED_SITE, run.model)
    )
    bandwidth = spelling.bandwidth(run.site.removeprefix("lab-"))
    prediction = predict(_profile_of(unshaped).with_bandwidth(bandwidth), run.config, run.mesh)
    return prediction.seconds * check.rate.value / run.config.global_batch - 1


def _cases(study: Analysis) -> Iterator[Case]:
    rates = [rate for workload in study.tables.workloads for rate in workload.rows(RATE)]
    for entry in advice.rankings(study.stored_runs, advice.question()):
        assert entry.ranking, entry.reason
        choice = entry.ranking.choices[0]
        ranked = [rate for rate in rates if rate.rank and rate.model == entry.runs[0].model]
        advised = next((rate for rate in ranked if rate.config_id == choice.config.id), None)
        if advised is None:
            name = advice.name_of(choice.variant)
            print(f"  {entry.title}: {name} is advised in a layout that was not run")
            yield Case(is_within_5_percent=False, is_tied_with_best=False)
            continue
        best = next(rate for rate in ranked if rate.rank == 1)
        share = statistics.ratio(advised.observations, best.observations).value
        p_value = statistics.p_value(advised.observations, best.observations)
        print(
            f"  {entry.title}, {advised.first_run.site}: "
            f"{advised.label.name} has {share:.2f} of the rate of {best.label.name}"
        )
        yield Case(
            is_within_5_percent=share >= 0.95, is_tied_with_best=p_value > 1 - statistics.LEVEL
        )


if __name__ == "__main__":
    {"run": run, "judge": judge}[sys.argv[1]](Path(sys.argv[2]))
