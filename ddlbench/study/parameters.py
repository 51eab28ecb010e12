"""The one vocabulary of study files, notebook parameters, `--set` and Python."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BeforeValidator, Field, model_validator

from ddlbench.errors import InputError, unknown
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.resources import SHIPPED, shipped_yaml
from ddlbench.study import files, spelling
from ddlbench.workloads import catalog

MAX_RUNS = 10_000
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "broadcast", "point-to-point")
CONVERGENCE_KEYS = ("epochs", "target", "evals_per_epoch", "stop_at_target")


def many(
    parse: Callable[[Any], Any],
    split: Callable[[Any], list[Any]] = spelling.items,
    every: Iterable[str] = (),
) -> BeforeValidator:
    """A key that takes one value or several. `every` is what "all" stands for."""

    def validate(value: Any) -> list[Any]:
        given = split(value)
        if not given:
            raise ValueError("is empty")
        if len(given) > MAX_RUNS:
            raise ValueError(f"has more than {MAX_RUNS:,} values")
        given = [
            n for item in given for n in (every if every and str(item).lower() == "all" else [item])
        ]
        return list({repr(item): item for item in map(parse, given)}.values())

    return BeforeValidator(validate)


def _code(spelt: str) -> str | None:
    """`file.py:factory`, made absolute, or `package.module:factory`."""
    where, _, name = spelt.rpartition(":")
    if spelt.endswith(".py"):
        raise ValueError(f'"{spelt}" needs the name of a function: {spelt}:factory')
    if where.endswith(".py"):
        if not spelling.path(where).is_file():
            raise ValueError(f"{spelling.path(where)} does not exist")
        return f"{spelling.path(where)}:{name}"
    return spelt if re.fullmatch(r"\w+(\.\w+)*:\w+", spelt) else None


def _model(value: Any) -> str:
    spelt = spelling.text(value)
    if name := spelling.match(spelt, catalog.BUILT_IN_MODELS) or _code(spelt):
        return name
    from ddlbench.workloads.models import torchvision_names  # slow, so only when it is needed

    return spelling.choice("model", [*catalog.BUILT_IN_MODELS, *torchvision_names()])(spelt)


def _dataset(value: Any) -> str:
    spelt = spelling.text(value)
    if name := spelling.match(spelt, catalog.DATASETS):
        return name
    if spelling.path(spelt).exists():
        return str(spelling.path(spelt))
    if code := _code(spelt):
        return code
    if re.search(r"[./\\]", spelt):
        raise ValueError(f"{spelling.path(spelt)} does not exist")
    raise ValueError(unknown("dataset", spelt, catalog.DATASETS))


def _site(value: Any) -> str:
    spelt, names = spelling.text(value), ["local", "slurm", *shipped_yaml("slurm/sites")]
    if name := spelling.match(spelt, names):
        return name
    if spelling.path(spelt).is_file():
        return str(spelling.path(spelt))
    is_path = re.search(r"[./\\]", spelt)
    raise ValueError(
        f"{spelling.path(spelt)} does not exist" if is_path else unknown("site", spelt, names)
    )


def _layout(value: Any) -> str:
    spelt = re.sub(r"\s*[-\u2013]\s*", "-", spelling.text(value).lower())
    if re.fullmatch(r"[1-9]\d{0,5}(-[1-9]\d{0,5})*", spelt) or spelt in ("straight", "auto"):
        return spelt
    raise ValueError(f'"{value}" is not straight, auto, or the replicas of each stage, as in 3-1')


def _cuts(value: Any) -> list[int]:
    cuts = [spelling.integer(cut) for cut in spelling.numbers(value)]
    if not cuts or cuts != sorted(set(cuts)) or cuts[0] < 1:
        raise ValueError(f"{cuts} must be layer numbers that rise from 1 or more")
    return cuts


def _sets_of_cuts(value: Any) -> list[Any]:
    is_nested = isinstance(value, list | tuple) and any(isinstance(v, list | tuple) for v in value)
    return list(value) if is_nested else [value]


def _synthetic(value: Any) -> bool | str:
    try:
        return (
            "jpeg" if spelling.text(value).lower() in ("jpeg", "jpg") else spelling.boolean(value)
        )
    except ValueError:
        raise ValueError(f'"{value}" is not true, false or jpeg') from None


def _exclusion(rule: Any) -> dict[str, list[Any]]:
    if not isinstance(rule, dict) or not rule:
        raise ValueError(
            f"each entry must be like {{implementation: gpipe, workers: 4}}, not {rule}"
        )
    plural = {str(k) + "s" * (f"{k}s".lower() in Study.model_fields): v for k, v in rule.items()}
    values = Study(**plural).model_dump(exclude_unset=True)
    if fixed := [key for key in values if key not in RUN_KEYS]:
        raise ValueError(f"{fixed[0]} is the same for all runs, so it cannot pick some out")
    if len(values) < len(rule):
        raise ValueError(f"{rule} has a key with no value")
    return values


def _exclusions(value: Any) -> list[dict[str, list[Any]]]:
    rules = files.parse(value) if isinstance(value, str) else value
    return [_exclusion(rule) for rule in (rules if isinstance(rules, list | tuple) else [rules])]


def _choices(kind: str, *names: str) -> BeforeValidator:
    return many(spelling.choice(kind, names))


_whole = many(spelling.integer, spelling.numbers)
_real = many(spelling.decimal, spelling.decimals)
Counts = Annotated[list[Annotated[int, Field(ge=1, le=10**9)]], _whole]
Sizes = Annotated[list[Annotated[int, Field(ge=1, le=2**16)]], _whole]
Switches = Annotated[list[bool], many(spelling.boolean)]
Switch = Annotated[bool, BeforeValidator(spelling.boolean)]
Seconds = Annotated[float, BeforeValidator(spelling.seconds), Field(gt=0)]
_implementation = spelling.choice("implementation", IMPLEMENTATIONS)
_collective = spelling.choice("collective", COLLECTIVES)
_TRAINERS = [name for name, found in IMPLEMENTATIONS.items() if "training" in found.phases]


class Study(files.Parameters):
    """A flat set of parameters; docs/studies.md explains each. Lists multiply."""

    site: Annotated[str, BeforeValidator(_site)] = "local"
    phase: Annotated[list[str], _choices("phase", "training", "inference", "collectives")] = [
        "training"
    ]
    implementations: Annotated[list[str], many(_implementation, every=_TRAINERS)] = ["pytorch"]
    datasets: Annotated[list[str], many(_dataset, every=catalog.IMAGE_DATASETS)] = ["mnist-5k"]
    models: Annotated[list[str], many(_model, every=catalog.MODELS)] = ["lenet"]
    synthetic: Annotated[list[bool | str], many(_synthetic)] = [False]
    sequence_length: Sizes | None = None
    data_dir: Annotated[str, BeforeValidator(lambda value: str(spelling.path(value)))] | None = None

    workers: Sizes = [1]
    workers_per_node: Sizes | None = None
    device: Annotated[list[str], _choices("device", "auto", "cpu", "cuda")] = ["auto"]
    threads: Sizes | None = None
    precision: Annotated[list[str], _choices("precision", "fp32", "bf16", "fp16")] = ["fp32"]
    compile: Switches = [False]
    tuned: Switches = [True]
    tf32: Switches | None = None
    backend: Annotated[list[str], _choices("backend", "gloo", "nccl", "mpi")] | None = None

    batch_size: Counts | None = None
    scaling: Annotated[list[str], _choices("scaling", "strong", "weak")] = ["strong"]
    steps: Counts | None = None
    warmup_steps: Annotated[list[Annotated[int, Field(ge=0, le=10**9)]], _whole] | None = None
    epochs: Sizes | None = None
    target: Annotated[list[float], _real] | None = None
    evals_per_epoch: Sizes | None = None
    stop_at_target: Switches | None = None
    optimizer: Annotated[list[str], _choices("optimizer", "sgd", "adamw")] | None = None
    clip: Annotated[list[Annotated[float, Field(gt=0)]], _real] | None = None
    lr: Annotated[list[Annotated[float, Field(gt=0)]], _real] | None = None
    momentum: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], _real] | None = None
    weight_decay: Annotated[list[Annotated[float, Field(ge=0)]], _real] | None = None
    schedule: Annotated[list[str], _choices("schedule", "constant", "cosine", "step")] | None = None

    accumulation: Sizes = [1]
    sharding: Annotated[list[str], _choices("sharding", "all", "node")] = ["all"]
    zero_stage: Annotated[list[Annotated[int, Field(ge=0, le=3)]], _whole] = [2]
    microbatches: Sizes | None = None
    layout: Annotated[list[str], many(_layout)] = ["straight"]
    cuts: Annotated[list[list[int]], many(_cuts, _sets_of_cuts)] | None = None
    memory_limit: Annotated[list[Annotated[int, Field(gt=0)]], many(spelling.size)] | None = None
    checkpoint: Annotated[list[str], _choices("checkpoint", "never", "except_last", "always")] = [
        "never"
    ]
    deferred_batch_norm: Switches = [False]
    stage_data: Switches = [False]

    collectives: Annotated[list[str], many(_collective, every=COLLECTIVES)] = list(COLLECTIVES)
    max_message: Annotated[int, BeforeValidator(spelling.size), Field(ge=4, le=2**33)] = 2**28

    repeats: Annotated[int, BeforeValidator(spelling.integer), Field(ge=1)] = 3
    seed: Annotated[int, BeforeValidator(spelling.integer), Field(ge=0, le=2**32)] = 0
    exclude: Annotated[list[dict[str, list[Any]]], BeforeValidator(_exclusions)] = []
    timeout: Seconds | None = None
    stall_timeout: Seconds = 1800.0
    pack: Switch | None = None
    each_node: Switch = False
    save_weights: Switch = False
    verify: Switch = True
    breakdown: Switch = True
    trace: Switch = False
    memory_run: Switch = False
    profile: Switch = False

    @model_validator(mode="after")
    def _is_one_kind_of_run(self) -> Self:
        if self.steps and (other := [key for key in CONVERGENCE_KEYS if getattr(self, key)]):
            raise ValueError(f"steps makes a speed run and {other[0]} a convergence run; keep one")
        if "collectives" in self.model_fields_set and "collectives" not in self.phase:
            raise ValueError("collectives are measured only with phase: collectives")
        return self

    @classmethod
    def load(cls, source: str | Path, /, **changes: Any) -> Self:
        """From a file or a shipped study. Paths in `changes` start from the working folder."""
        path, shipped = Path(source).expanduser(), shipped_yaml("studies")
        if not path.is_file():
            name = spelling.match(str(source).removesuffix(".yaml"), shipped)
            if path.is_dir() and not name:
                raise InputError(f"{source} is a folder; name a study file")
            if not name:
                is_path = path.suffix or len(path.parts) > 1
                raise InputError(
                    f"{source} does not exist"
                    if is_path
                    else unknown("study", str(source), shipped)
                )
            path = shipped[name]
        changes, values = cls.by_key(changes), files.read(path)
        with files.naming(path.name):
            values = cls.by_key(values)
        # Asking for one kind of run puts the file's other kind aside.
        given = {key for key, value in changes.items() if not spelling.is_blank(value)}
        aside: tuple[str, ...] = ()
        if "steps" in given:
            aside = CONVERGENCE_KEYS
        elif given & set(CONVERGENCE_KEYS):
            aside = ("steps",)
        kept = {key: value for key, value in values.items() if key not in [*changes, *aside]}
        folder = path.resolve().parent
        study = cls.from_values(kept, path, None if folder == SHIPPED / "studies" else folder)
        return cls(**study.given() | changes)

    def given(self) -> dict[str, Any]:
        """The keys that were set, in a form that reads back as the same study from anywhere."""
        values = self.model_dump(exclude_unset=True)
        is_single = {k for k, v in values.items() if k in RUN_KEYS and k != "cuts" and len(v) == 1}
        return {key: value[0] if key in is_single else value for key, value in values.items()}

    def to_yaml(self) -> str:
        flow = None if any(isinstance(value, list) for value in self.given().values()) else False
        return yaml.safe_dump(
            self.given() or {"site": self.site},
            sort_keys=False,
            default_flow_style=flow,
            allow_unicode=True,
        )


_STUDY_WIDE = (
    *("site", "data_dir", "repeats", "seed", "exclude", "timeout", "stall_timeout", "pack"),
    *("each_node", "save_weights", "verify", "breakdown", "trace", "memory_run", "profile"),
    *("collectives", "max_message"),
)
#: The keys that describe a run, and so multiply.
RUN_KEYS = tuple(key for key in Study.model_fields if key not in _STUDY_WIDE)
