"""The advice for a kind of GPU node, in words and tables. study/appraisal.py works it out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ddlbench.advisor.estimates import EstimatedProfile
from ddlbench.advisor.suggestions import Appraisal, Candidate
from ddlbench.analysis import advice_parts, labels
from ddlbench.analysis.evidence import USUAL_ERROR
from ddlbench.analysis.tables import Cell, Table, Text, figure, percentage, predicted, with_interval
from ddlbench.core.config import Config, Value
from ddlbench.core.errors import Unsupported
from ddlbench.core.options import CLASSIFICATION, OFFLOAD, Role
from ddlbench.core.records import Record
from ddlbench.implementations import own_keys

_GIB = 2**30
#: Below this, the recommendation also names a choice that has fewer GPUs.
_POOR_EFFICIENCY = 0.5


def sections(appraisals: Sequence[Appraisal]) -> list[list[Text | Table]]:
    """For each workload: a heading, a recommendation, the table and its notes."""
    return [_section(appraisal, _title(appraisal, appraisals)) for appraisal in appraisals]


def narrow_sections(appraisals: Sequence[Appraisal]) -> list[Text | Table]:
    """The same for half of a laptop's screen, where the keys go beside the implementation."""
    parts: list[Text | Table] = []
    for heading, *others in sections(appraisals):
        assert isinstance(heading, Text)
        parts.append(Text(heading.text, "h4"))
        parts += [
            Table([*map(_narrowed, it.rows)]) if isinstance(it, Table) else it for it in others
        ]
    return parts


def _narrowed(row: Mapping[str, Cell]) -> dict[str, Cell]:
    name = labels.joined(f"{row['implementation']} on {row['workers']}", str(row["keys"]))
    if row["from"] != "study":
        name += " (suggested)"
    kept = ("fits", "samples/s", "GiB per GPU", "limited by")
    return {"choice": name, **{heading: row[heading] for heading in kept}}


def records(appraisals: Sequence[Appraisal]) -> list[Record]:
    return [
        advice_parts.record(it.config, it.mesh, it.prediction, appraisal.data, it.measured_seconds)
        | {"fits": it.fits, "as_studied": it.as_studied, "hardware": appraisal.hardware.name}
        for appraisal in appraisals
        for it in appraisal.candidates
    ]


def unpredicted_notes(appraisal: Appraisal) -> list[str]:
    names_by_reason = defaultdict(list)
    for config, reason in appraisal.unpredicted:
        name = labels.bracketed(config.implementation, labels.in_words(labels.always_named(config)))
        names_by_reason[reason].append(f"{name} on {config.workers}")
    return [
        f"No prediction for {', '.join(dict.fromkeys(names))} as studied: {reason}."
        for reason, names in names_by_reason.items()
    ]


def _title(appraisal: Appraisal, everything: Sequence[Appraisal]) -> str:
    def subject(config: Config) -> str:
        return f"{config.model} on {config.data_label}"

    config = appraisal.workload
    alike = [it.workload for it in everything if subject(it.workload) == subject(config)]
    settings = labels.describe(config, labels.differing(alike, Role.WORKLOAD))
    return f"{labels.bracketed(subject(config), settings)}, with {appraisal.hardware.name}"


def _section(appraisal: Appraisal, title: str) -> list[Text | Table]:
    parts: list[Text | Table] = [Text(f"Predicted for {title}", "h3")]
    notes = unpredicted_notes(appraisal)
    if appraisal.candidates:
        parts += [Text(_recommendation(appraisal)), Table(_rows(appraisal), f"predicted {title}")]
        notes = [*_source_notes(appraisal), *_setting_notes(appraisal), *notes]
    return parts + [Text(note) for note in notes]


def _keys(candidate: Candidate, appraisal: Appraisal) -> str:
    """What a study has to say for it, as `--set` takes that."""
    changes = own_keys.changes(candidate.config, appraisal.given_keys)
    if candidate.config.batch_size != appraisal.workload.batch_size:
        changes["batch_size"] = candidate.config.batch_size
    return " ".join(f"{key}={_as_typed(value)}" for key, value in changes.items())


def _as_typed(value: Value) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _name(candidate: Candidate, appraisal: Appraisal) -> str:
    config = candidate.config
    name = f"{config.implementation} on {labels.counted(config.workers, 'GPU')}"
    return labels.bracketed(name, _keys(candidate, appraisal))


def _efficiency(candidate: Candidate) -> float:
    """The share of a step that is an even share of one GPU's passes over the batch."""
    prediction = candidate.prediction
    return (prediction.seconds - sum(prediction.losses.values())) / candidate.seconds


def _recommendation(appraisal: Appraisal) -> str:
    best, *others = appraisal.candidates
    if not best.fits:
        return (
            f"Nothing here is likely to fit in {figure(appraisal.hardware.memory / _GIB)} GiB. The "
            f"nearest is {_name(best, appraisal)}, which needs about "
            f"{figure(best.prediction.memory_bytes / _GIB)} GiB. Add GPUs, or train less, as "
            "with `lora` or a shorter `sequence_length`."
        )
    if best.is_lossy:
        return advice_parts.ONLY_LOSSY
    others = [it for it in others if not it.is_lossy]
    source = "as measured" if best.measured_seconds else "by prediction"
    text = f"Try {_name(best, appraisal)} first, for about {figure(best.rate)} samples/s {source}."
    efficient = next((it for it in others if it.fits and _efficiency(it) >= _POOR_EFFICIENCY), None)
    if (
        _efficiency(best) < _POOR_EFFICIENCY
        and efficient
        and efficient.config.workers < best.config.workers
    ):
        text += (
            f" Its efficiency is only {_efficiency(best):.0%}, where {_name(efficient, appraisal)} "
            f"has {_efficiency(efficient):.0%}."
        )
    if not best.surely_fits:
        text += " Its memory is tight."
        if safe := next((it for it in others if it.surely_fits), None):
            text += f" If it runs out, use {_name(safe, appraisal)}."
    if close := sum(it.fits and it.rate > (1 - USUAL_ERROR) * best.rate for it in others):
        rivals = "the next row" if close == 1 else f"the next {close} rows"
        text += f" A prediction cannot tell it from {rivals}, so let a run decide."
    return text


def _rows(appraisal: Appraisal) -> list[dict[str, Cell]]:
    tokens = advice_parts.tokens_per_sample(appraisal.data)
    sizes = {(it.config.workers, it.config.nodes) for it in appraisal.candidates}
    shows_nodes = len(sizes) > len({workers for workers, _ in sizes})
    rows = []
    for place, it in enumerate(appraisal.candidates, 1):
        config, prediction = it.config, it.prediction
        rate = advice_parts.rate_with_range(config, prediction)
        token_rate = figure(tokens * it.rate) if tokens else None
        if it.measured_seconds:
            rate = figure(it.rate)
        else:
            token_rate = predicted(token_rate)
        memory = prediction.memory_bytes / _GIB, *prediction.memory_range.times(1 / _GIB)
        name = labels.bracketed(config.implementation, "lossy" if it.is_lossy else None)
        rows.append(
            {
                "rank": place,
                "implementation": f"{name}*" if it.is_stale else name,
                "workers": config.workers,
                "fits": _fit(it),
                "samples/s": rate if it.fits else None,
                "tokens/s": token_rate if it.fits else None,
                "efficiency": predicted(percentage(_efficiency(it))) if it.fits else None,
                "GiB per GPU": predicted(with_interval(memory)),
                "nodes": config.nodes if shows_nodes else None,
                "batch": config.global_batch,
                "from": "study" if it.as_studied else "suggested",
                "keys": _keys(it, appraisal),
                "limited by": _limit(it),
            }
        )
    return rows


def _fit(candidate: Candidate) -> str:
    if candidate.surely_fits:
        return "yes"
    return "tight" if candidate.fits else "no"


def _limit(candidate: Candidate) -> str:
    if candidate.fits:
        return candidate.prediction.limit
    return "memory: it ran out" if candidate.ran_out_of_memory else "memory"


def _source_notes(appraisal: Appraisal) -> Iterator[str]:
    hardware, profile, candidates = appraisal.hardware, appraisal.profile, appraisal.candidates
    assert profile
    workload = appraisal.workload
    has_tf32 = workload.precision == "fp32" and workload.tf32 and hardware.tf32_flops
    precision = "fp32 with TF32" if has_tf32 else workload.precision
    source = "the model's shapes and the data sheets"
    if profile.stored:
        source = "the folder's profile on such GPUs, and the model's shapes"
    yield (
        f"~ Predicted, not measured, from {source}: {hardware.gpus_per_node} GPUs of "
        f"{figure(hardware.memory / _GIB)} GiB per node, in {precision}. "
        "The ranges in brackets come from the errors on published runs. Memory is as "
        "nvidia-smi would show it, and is tight if its range passes the GPU's."
    )
    if any(it.measured_seconds for it in candidates):
        yield "A rate without a ~ is the median of the folder's own runs on such GPUs."
    if not profile.stored:
        yield "The time to read the data is left out."
    if not profile.stored and _is_mostly_convolutions(profile):
        yield (
            "The rate of convolutions is fitted to ResNet-50 alone. Wide ones, as in VGG, may be "
            "up to twice as fast, which the ranges leave out."
        )
    if profile.layer_count == 1:
        yield "The model cannot be cut into layers, so no overlap or saving within it is counted."
    rows = [
        advice_parts.LinkEffect(_name(it, appraisal), it.config.nodes, it.rate, slow)
        for it, slow in zip(candidates, appraisal.rates_on_slow_links, strict=True)
        if it.fits and not it.is_lossy
    ]
    is_timed = any(timing.kind == "between" for timing in profile.given_links)
    if nominal := profile.bandwidth or (None if is_timed else hardware.between_nodes):
        yield from advice_parts.link_notes(rows, nominal, profile.bandwidth_share("cuda"))
    elif is_timed:
        yield "The link between nodes is as it was measured."
    if any(it.fits and it.mesh.stages > 1 and it.config.nodes > 1 for it in candidates):
        yield (
            "On one published cluster, most pipelines that crossed nodes were several times slower "
            "than this model predicts, for no known cause. The ranges leave that out, so measure."
        )


def _is_mostly_convolutions(profile: EstimatedProfile) -> bool:
    try:
        work = profile.sizes(1).forward
    except Unsupported:
        return False  # The candidates were sized with other types of weights than the plain model.
    return bool(work.convolution_flops.sum() > work.matrix_flops.sum())


def _setting_notes(appraisal: Appraisal) -> Iterator[str]:
    config, hardware, candidates = appraisal.workload, appraisal.hardware, appraisal.candidates
    library = appraisal.model.library
    if library and library.objective == CLASSIFICATION and appraisal.data.is_text:
        yield "The model is trained as a classifier, so it has no head over its vocabulary."
    if any(it.is_stale for it in candidates):
        yield "* Computes gradients with stale weights, so it may need more steps to learn as well."
    if any(it.is_lossy for it in candidates):
        yield advice_parts.LOSSY_COMES_LAST
    if any(it.config.batch_size != config.batch_size for it in candidates):
        yield (
            f"Where {config.batch_size:,} samples are too few to share, the batch has one for each "
            "GPU. A larger batch may need more epochs."
        )
    if any(it.config.value_of(OFFLOAD) for it in candidates):
        yield "`offload` also needs 12 to 16 bytes of the hosts' memory for each trained weight."
    half = "bf16" if hardware.bf16_flops else "fp16"
    if config.precision == "fp32" and hardware.matrix_unit_flops(half, tf32=False):
        yield f"The study is in fp32. With precision={half}, it should be faster and smaller."
    elif config.precision != "fp32" and not hardware.matrix_unit_flops(config.precision, False):
        yield f"This GPU has no units for {config.precision}, so it is taken to compute as in fp32."
