"""The answer in words, for the top of the report and the end of the terminal's output."""

import math
from collections.abc import Sequence

from ddlbench.analysis import equipment, inference, learning, scripts, search, windows
from ddlbench.analysis.answer import Answer, LeftOut
from ddlbench.analysis.decision import EQUIVALENT, FASTER, UNDECIDED
from ddlbench.analysis.estimates import RATE, TIME_TO_TARGET, EstimateRow
from ddlbench.analysis.labels import counted, joined, listed
from ddlbench.analysis.learning import Learning
from ddlbench.analysis.tables import Cell, Table, Text, figure, with_interval
from ddlbench.core.options import INFERENCE, TRAINING
from ddlbench.core.script import is_script

#: With more workloads than this, the answer is a table, and its sentences move to the findings.
MOST_IN_WORDS = 4
_MOST_REASONS_LISTED = 6
_LONGEST_REASON = 160
_NOT_VERIFIED = "Its updates were not verified against serial training."
_LOSSY = "Its compression is lossy, so its weights are not those of serial training."
#: Two scores that differ by less than this share are the same.
_ROUNDING = 1e-4


def section(answers: Sequence[Answer]) -> list[Text | Table]:
    if len(answers) > MOST_IN_WORDS:
        return [Table([_table_row(answer) for answer in answers], "answers")]
    return [part for answer in answers for part in in_full(answer)]


def in_full(answer: Answer) -> list[Text]:
    return [Text(answer.title, "h3"), *map(Text, sentences(answer))]


def sentences(answer: Answer) -> list[str]:
    if answer.recommended is None:
        nothing = "Nothing can be recommended, because nothing can be ranked."
        return [nothing, *_about_script(answer), _left_out(answer)]
    paragraphs = [
        _recommendation(answer, answer.recommended),
        joined(_certainty(answer), *_cautions(answer), separator=" "),
        *_reservations(answer),
        *_about_script(answer),
        _learning(answer, answer.recommended),
        _about_compression(answer.recommended),
        _about_inference(answer, answer.recommended),
        _left_out(answer),
    ]
    return [paragraph for paragraph in paragraphs if paragraph]


def goal_of(answer: Answer) -> str:
    """As in "93% accuracy"."""
    target, metric = answer.run.config.target, answer.run.metric
    assert target is not None
    return f"{100 * target:g}% accuracy" if metric == "accuracy" else f"{metric} {target:g}"


def _recommendation(answer: Answer, best: EstimateRow) -> str:
    assert answer.workload
    name = best.label.name
    opening = f"The best so far is {name}." if answer.verdict == UNDECIDED else f"Use {name}."
    if len(answer.contenders) == 1:
        opening = f"Only {name} can be recommended."
    rate = f"{figure(answer.workload.row(best.configuration, RATE).value)} samples/s"
    speed, afterword = f"It runs at {rate}", ""
    if answer.measure == TIME_TO_TARGET:
        speed = f"It reaches {goal_of(answer)} in {figure(best.value)} s"
        afterword = f" Its throughput is {rate}."
    if not (nearest := answer.nearest_rival):
        return f"{opening} {speed}.{afterword}"

    rival, lead = nearest
    text = f"{opening} {speed}, which is {with_interval(lead.ratio)} times as fast as "
    text += rival.label.name
    speed_up = answer.lead_over_baseline
    if speed_up and best.reference not in (best.configuration, rival.configuration):
        baseline = answer.workload.baseline_name
        text += f", and {with_interval(speed_up)} times as fast as {baseline}"
    return f"{text}.{afterword}"


def _certainty(answer: Answer) -> str:
    decision = answer.decision
    assert decision
    if len(answer.contenders) == 1:
        text = "Verdict: undecided, because nothing else can be ranked against it."
        has_failure = any(
            entry.may_yet_win or entry.run.status == "failed" for entry in answer.left_out
        )
        return f"{text} Running the study again tries the others again." if has_failure else text
    margin = f"{100 * decision.margin:g}%"
    launches = sum(decision.contrasts.counts)
    evidence = f"with 95% confidence, from {launches:,} launches"
    if waiting := [entry.name for entry in answer.left_out if entry.may_yet_win]:
        return f"Verdict: undecided, because {listed(waiting)} may yet win. Run the study again."
    if decision.verdict == FASTER:
        rivals = len(answer.contenders) - 1
        others = "its one rival" if rivals == 1 else f"each of its {rivals:,} rivals"
        return f"Verdict: faster than {others}, {evidence}."
    if decision.verdict == EQUIVALENT:
        return f"Verdict: equivalent, {evidence}. {_equivalence(answer, margin)}"
    equivalence = _equivalence(answer, margin) if decision.rivals(EQUIVALENT) else None
    return joined(_why_undecided(answer, margin), equivalence, separator=" ")


def _equivalence(answer: Answer, margin: str) -> str:
    assert answer.decision
    leader = answer.contenders[answer.decision.leader]
    equals = [answer.contenders[index] for index in answer.decision.rivals(EQUIVALENT)]
    names = listed([row.label.name for row in equals])
    text = f"The fastest, {leader.label.name}, is within {margin} of {names}"
    if any(row.workers != leader.workers for row in equals):
        return f"{text}, so take the fewest workers."
    if len({row.first_run.is_lossy for row in (leader, *equals)}) > 1:
        return f"{text}, so do without compression."
    return f"{text}, so take whichever suits you."


def _why_undecided(answer: Answer, margin: str) -> str:
    decision = answer.decision
    assert decision
    leader = answer.contenders[decision.leader]
    rivals = [answer.contenders[index] for index in decision.rivals(UNDECIDED)]
    if once := [row.label.name for row in (leader, *rivals) if len(row.observations) < 2]:
        who = "" if len(once) == len(answer.contenders) else f" for {listed(once)}"
        text = f"Verdict: undecided. One repeat gives no interval{who}"
        if answer.repeating.is_autotuned and answer.repeating.why_stopped:
            return f"{text}. {answer.repeating.why_stopped}"
        return f"{text}; use repeats: auto."
    names = listed([row.label.name for row in rivals], "or")
    text = (
        f"Verdict: undecided. {leader.label.name} is not shown to be faster than {names}, nor "
        f"to be within {margin} of {'it' if len(rivals) == 1 else 'them'}."
    )
    if needed := answer.repeats_needed:
        text += f" About {needed:,} repeats of each would decide it."
    else:
        text += " Over 1,000 repeats would be needed; a wider margin needs fewer."
    if not answer.repeating.has_auto_repeats:
        return f"{text} Run the study again with repeats: auto to repeat only these."
    return joined(text, answer.repeating.why_stopped, separator=" ")


def _cautions(answer: Answer) -> list[str]:
    assert answer.decision and answer.workload and answer.recommended
    cautions = []
    # A configuration that has run in two environments is in the ranking twice.
    unfinished = sum({row.config_id: row.unfinished for row in answer.contenders}.values())
    if unfinished:
        runs = counted(unfinished, "planned run")
        cautions.append(f"This may change, with {runs} of the ranked configurations unfinished.")
    if answer.repeating.is_autotuned:
        cautions.append(search.caution(answer.run.study_folder, answer.run.config))
    if answer.decision.contrasts.is_adjusted:
        cautions.append("The ratios allow for a drift between the repeats; the plain means do not.")
    if answer.measure == TIME_TO_TARGET:
        rates = [answer.workload.row(row.configuration, RATE) for row in answer.contenders]
        highest = max(rates, key=lambda rate: rate.value)
        own = answer.workload.row(answer.recommended.configuration, RATE)
        if highest.value > own.value * (1 + answer.decision.margin):
            cautions.append(
                f"The ranking is by time to the target; {highest.label.name} has a higher "
                f"throughput, of {figure(highest.value)} samples/s."
            )
    elif answer.run.config.target is not None:
        cautions.append(
            f"The ranking is by throughput, because nothing in it reached {goal_of(answer)} in "
            "every repeat."
        )
    return cautions


def _reservations(answer: Answer) -> list[str]:
    """How the measurements that the answer rests on fall short, although they are ranked."""
    assert answer.workload
    about_windows = windows.sentences(answer.workload.repeats_by_name(answer.contenders))
    return about_windows + equipment.loader_sentences(answer.contenders)


def _about_script(answer: Answer) -> list[str]:
    if not (answer.workload and is_script(answer.run.config)):
        return []
    return [*scripts.sentences(answer.workload), scripts.NOT_OF_EQUAL_WORK]


def _about_compression(best: EstimateRow) -> str | None:
    if not best.first_run.is_lossy:
        return None
    checked = " It was verified only to compress by its rule." if best.first_run.verified else ""
    return f"{_LOSSY}{checked} The ranking holds for this target; a harder one may change it."


def _about_inference(answer: Answer, best: EstimateRow) -> str | None:
    if answer.report is None or answer.run.config.phase != INFERENCE:
        return None
    return inference.paragraph(answer.report, best)


def _reservations_in_brief(answer: Answer) -> str:
    if answer.workload is None:
        return ""
    runs = [run for row in answer.contenders for run in answer.workload.repeats(row)]
    is_unequal = equipment.have_unequal_loaders(answer.contenders)
    loaders = "unequal loader cores" if is_unequal else None
    return joined(*windows.notes(runs), loaders, separator="; ")


def _learning(answer: Answer, best: EstimateRow) -> str | None:
    compared = answer.learning
    if compared is None or answer.run.config.phase != TRAINING or is_script(answer.run.config):
        return None
    if compared.verdict == learning.NOT_MEASURED:
        return _unmeasured_learning(answer, best, compared)
    metric = answer.run.metric
    own = _score(compared.score.value, metric)
    if compared.score.configuration == compared.reference.configuration:
        return f"Learning: it is the serial program itself, and its final {metric} is {own}."
    theirs = _score(compared.reference.value, metric)
    text = f"its final {metric} is {own}, against {theirs} for {compared.reference.label.name}"
    if compared.difference and _is_rounding(compared):
        text += ". With equal seeds, their scores are the same"
    elif compared.difference:
        is_accuracy = metric == "accuracy"
        scaled = compared.difference.times(100 if is_accuracy else 1)
        value, low, high = [f"{x:+.1f}" if is_accuracy else f"{x:+.3g}" for x in scaled]
        interval = "" if low.endswith("nan") else f" ({low} to {high})"
        text += f". With equal seeds, the difference is {value}{interval}"
        text += " points" if is_accuracy else ""
    verdict = {
        learning.AS_WELL: "It learns as well",
        learning.WORSE: "It learns worse",
        learning.UNDECIDED: "These repeats cannot tell whether it learns as well",
    }[compared.verdict]
    unverified = f" {_NOT_VERIFIED}" if best.first_run.lacks_verification else ""
    return f"{verdict}: {text}.{unverified}"


def _is_rounding(compared: Learning) -> bool:
    assert compared.difference
    sizes = [abs(number) for number in compared.difference if not math.isnan(number)]
    return max(sizes) <= _ROUNDING * abs(compared.reference.value)


def _score(value: float, metric: str | None) -> str:
    return f"{value:.1%}" if metric == "accuracy" else figure(value)


def _unmeasured_learning(answer: Answer, best: EstimateRow, compared: Learning) -> str:
    run = best.first_run
    if answer.measure == TIME_TO_TARGET and run.config.stop_at_target:
        text = "Learning: each of its repeats reached the target, and stopped there."
        return f"{text} {_NOT_VERIFIED}" if run.lacks_verification else text
    text = "Learning was not measured; for that, set epochs or a target, on real data."
    if compared.score.estimate and not run.config.stop_at_target:
        assert answer.workload
        has_lossy = any(row.first_run.is_lossy for row in answer.workload.ranked)
        others = "without compression " if has_lossy and not run.is_lossy else ""
        text = (
            f"Learning: its final {run.metric} is {_score(compared.score.value, run.metric)}, and "
            f"no ranked configuration {others}does better. There is no ranked pytorch run to "
            "compare with."
        )
    elif run.metric:
        text = "The final scores cannot be compared."
    if learning.is_stale(run):
        return f"{text} It computes gradients with stale weights, so it may need more steps."
    if run.config.global_batch > compared.reference.first_run.config.global_batch:
        larger = f"Its global batch is larger than that of {compared.reference.label.name}"
        return f"{text} {larger}, so it may need more epochs."
    if run.verified:
        return (
            text if run.is_lossy else f"{text} Its updates were verified against serial training."
        )
    return f"{text} {_NOT_VERIFIED}"


def _left_out(answer: Answer) -> str:
    by_reason: dict[str, list[LeftOut]] = {}
    for entry in sorted(answer.left_out, key=lambda entry: not entry.is_ahead):
        by_reason.setdefault(entry.reason, []).append(entry)
    parts = []
    for reason, entries in list(by_reason.items())[:_MOST_REASONS_LISTED]:
        short = reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}..."
        is_ahead = any(entry.is_ahead for entry in entries)
        despite = ", despite a higher throughput" if is_ahead else ""
        parts.append(f"{listed([entry.name for entry in entries])}{despite} ({short})")
    if unlisted := sum(map(len, list(by_reason.values())[_MOST_REASONS_LISTED:])):
        parts.append(f"and {unlisted:,} more")
    return f"Left out of the ranking: {'; '.join(parts)}." if parts else ""


def _table_row(answer: Answer) -> dict[str, Cell]:
    row: dict[str, Cell] = {"workload": answer.title}
    best, nearest, compared = answer.recommended, answer.nearest_rival, answer.learning
    is_judged = compared is not None and compared.verdict != learning.NOT_MEASURED
    return row | {
        "use": best.series if best else "nothing",
        "workers": best.workers if best else None,
        "verdict": answer.verdict,
        "lead": with_interval(nearest[1].ratio) if nearest else None,
        "over": nearest[0].label.name if nearest else None,
        "by": ("time to target" if answer.measure != RATE else "throughput") if best else None,
        "learns": compared.verdict if compared and is_judged else None,
        "left out": len(answer.left_out) or None,
        "note": _reservations_in_brief(answer),
    }
