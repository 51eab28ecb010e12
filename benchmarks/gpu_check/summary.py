"""What the check prints."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ddlbench.core.records import Record

_MOST_NAMED_TESTS = 5


def show(message: str) -> None:
    # The results must still be written if the terminal or the pipe has gone.
    with contextlib.suppress(OSError):
        print(message, flush=True)


def notice(hardware: Record, is_small: bool) -> str | None:
    """Why the figures must not be taken for a GPU's, if that is so."""
    if not hardware.get("devices"):
        return "The device could not be identified, so no target is judged."
    if not hardware["is_real_gpu"]:
        return "This ran on a stand-in for CUDA, not on a GPU. Its figures say nothing about a GPU."
    if is_small:
        return "This ran at small sizes. Its figures say nothing about speed."
    return None


def text(results: Record, out: Path) -> str:
    lines = [""]
    for name, outcome in results["parts"].items():
        line = f"{name}: {outcome['status'].replace('_', ' ')}"
        if "seconds" in outcome:
            line += f" ({outcome['seconds']:.0f} s)"
        if outcome.get("cause"):
            line += f": {outcome['cause']}"
        lines += [line, *(f"    {detail}" for detail in _details(outcome))]
    lines.append("")
    if results["notice"]:
        lines.append(results["notice"])
    ending = {"ok": "passed", "failed": "failed", "interrupted": "was interrupted"}
    lines.append(f"The check {ending[results['status']]} after {results['seconds']:.0f} s.")
    lines.append(f"The results are in {out.absolute()}")
    return "\n".join(lines)


def _details(outcome: Record) -> Iterator[str]:
    for name, count in Counter(device["name"] for device in outcome.get("devices", [])).items():
        yield f"{count} x {name}, torch {outcome['versions']['torch']}"
    if "ratio" in outcome:
        yield _ratio(outcome)
    for case in outcome.get("comparisons", []):
        yield (
            f"{case['what']}: the predicted step time is off by {case['step_time_error']:+.0%}, "
            f"and memory by {case['memory_error']:+.0%}"
        )
    if tests := outcome.get("tests"):
        yield from _tests(tests)


def _ratio(outcome: Record) -> str:
    if outcome["target_met"] is None:
        verdict = f"not judged, because {outcome['not_judged_because']}"
    else:
        verdict = "met" if outcome["target_met"] else "missed"
    spread = f"{outcome['lowest']:.3f} to {outcome['highest']:.3f}"
    if len(outcome["ratios"]) == 1:
        spread = "one round"
    return (
        f"{outcome['what']}: {outcome['ratio']:.3f} times as fast ({spread}); "
        f"the target of {outcome['target']} is {verdict}"
    )


def _tests(tests: Record) -> Iterator[str]:
    counts = Counter(test["outcome"].replace("_", " ") for test in tests.values())
    yield ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    bad = [name for name, test in tests.items() if test["outcome"] in ("failed", "unfinished")]
    for name in bad[:_MOST_NAMED_TESTS]:
        yield f"{tests[name]['outcome']}: {name}"
