"""The study keys. Each is declared once, here, and everything else asks this table.

To add a key, declare an `Option` below and read it where it takes effect: with
`config.value_of(THE_OPTION)` if it describes a run, or as `study.its_name` if it is study-wide.
Give a new run key the default None, because every other value enters the configuration's id.
"""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, Generic, TypeVar

from ddlbench.core import spelling
from ddlbench.core.spelling import boolean, choice, decimal_number, text, whole_number

T = TypeVar("T")

TRAINING, INFERENCE, COLLECTIVES = "training", "inference", "collectives"
ALL_PHASES = (TRAINING, INFERENCE, COLLECTIVES)
CLASSIFICATION, REGRESSION = "classification", "regression"
CAUSAL_LM, SEQ2SEQ = "causal-lm", "seq2seq"
#: The value of `tokenizer` that asks for ddlbench's own word ids.
WORDS = "words"
#: The two ways of cutting a model into layers.
BY_TRACE, BY_BLOCKS = "trace", "blocks"
AUTO = "auto"
INVERSE_SQRT = "inverse-sqrt"
POWERSGD = "powersgd"
LOSSY_COMPRESSIONS = ("fp16", "bf16", POWERSGD)
USUAL_POWERSGD_RANK = 4
DEFAULT_MARGIN = 0.05
OPERATIONS = ("all-reduce", "all-gather", "reduce-scatter", "broadcast", "point-to-point")


class Role(Enum):
    """What it means when two runs differ in a key."""

    STUDY = "It has one value for the whole study."
    SUBJECT = "It names what is run: the phase, the implementation, the model or the data."
    SIZE = "It is the number of workers."
    WORKLOAD = "It changes the work, so runs that differ in it are never ranked together."
    VARIANT = "It is another way to do the same work, so its values are ranked together."
    SIZED_VARIANT = "It is a variant whose value often follows from the number of workers."


@dataclass(frozen=True)
class Option(Generic[T]):
    """A study key. An implementation from another package may declare options of its own."""

    name: str
    #: Turns one value, as it was typed, into a T, or raises ValueError with the reason.
    parse: Callable[[Any], T]
    help: str
    #: None means that planning chooses the value, or that the key is off.
    default: T | None = None
    _: KW_ONLY
    role: Role = Role.VARIANT
    #: Other phases ignore the key.
    phases: tuple[str, ...] = (TRAINING,)
    #: Whether every implementation uses it. Otherwise only those that list it do.
    is_general: bool = True
    #: Whether each of its values is verified separately. Those of a variant always are.
    changes_updates: bool = False
    #: Turns what was typed into a list of values, for a key that takes several.
    split: Callable[[Any], list[Any]] = spelling.items

    @property
    def multiplies(self) -> bool:
        """Whether it takes a list, with runs for each value."""
        return self.role is not Role.STUDY


#: ddlbench's own keys by name. Runs are listed in this order, with the last key varying fastest.
OPTIONS: dict[str, Option[Any]] = {}


def _declare(
    name: str, parse: Callable[[Any], T], help: str, default: T | None = None, **traits: Any
) -> Option[T]:
    option = OPTIONS[name] = Option(name, parse, help, default, **traits)
    return option


def _layout(value: Any) -> str:
    layout = re.sub(r"\s*[-\u2013]\s*", "-", text(value).lower())
    if re.fullmatch(r"[1-9]\d{0,5}(-[1-9]\d{0,5})*", layout) or layout in ("straight", "auto"):
        return layout
    raise ValueError(f'"{value}" is not straight, auto, or the replicas of each stage, as in 3-1')


def _cuts(value: Any) -> list[int]:
    cuts = [spelling.integer(cut) for cut in spelling.numbers(value)]
    if not cuts or cuts != sorted(set(cuts)) or cuts[0] < 1:
        raise ValueError(f"{cuts} must be layer numbers that rise from 1 or more")
    return cuts


def _lists_of_cuts(value: Any) -> list[Any]:
    """One list of cuts is one value. Only a list of lists is several."""
    is_nested = isinstance(value, list | tuple) and any(isinstance(v, list | tuple) for v in value)
    return list(value) if is_nested else [value]


def _synthetic(value: Any) -> bool | str:
    try:
        return "jpeg" if text(value).lower() in ("jpeg", "jpg") else boolean(value)
    except ValueError:
        raise ValueError(f'"{value}" is not true, false or jpeg') from None


def _columns(value: Any) -> dict[str, str | list[str]]:
    """The name, or the names, of the input's columns and of the label's."""
    example = "{input: text, label: label}"
    if not isinstance(value, dict) or not value:
        raise ValueError(f"must be like {example}, not {value}")
    columns: dict[str, str | list[str]] = {}
    for typed, names in value.items():
        role = spelling.match(str(typed).lower().removesuffix("s"), ["input", "label"])
        if role is None or role in columns:
            raise ValueError(f'takes input and label once each, as in {example}, not "{typed}"')
        if isinstance(names, list | tuple):
            if not names:
                raise ValueError(f"{role} is empty")
            columns[role] = [text(name) for name in names]
        elif not spelling.is_blank(names):
            columns[role] = text(names)
    if not columns:
        raise ValueError(f"names no column; it must be like {example}")
    return columns


def _repeats(value: Any) -> int | str:
    if spelling.match(text(value), [AUTO]):
        return AUTO
    if text(value)[:1].isalpha():
        raise ValueError(f'"{value}" is not a number or {AUTO}')
    return whole_number(at_least=1)(value)


def _margin(value: Any) -> float:
    share = spelling.decimal(value)
    if not 0 < share < 1:
        raise ValueError(f"{value} is not a share between 0 and 1; write it as 5% or 0.05")
    return share


def _budget(value: Any) -> float:
    try:
        return spelling.bounded(spelling.seconds, above=0)(value)
    except ValueError as error:
        raise ValueError(f"{error}; write a time such as 20h, 90min or 1:30:00") from None


_SMALL_COUNT = whole_number(at_least=1, at_most=2**16)
_LARGE_COUNT = whole_number(at_least=1, at_most=10**9)
_WITH_A_MODEL = (TRAINING, INFERENCE)

# What is run. study/names.py checks the names of sites, implementations, datasets and models.

SITE = _declare(
    "site",
    text,
    "Where the study runs: `local`, `slurm`, the name of a shipped site, or a site file.",
    "local",
    role=Role.STUDY,
)
PHASE = _declare(
    "phase",
    choice("phase", ALL_PHASES),
    "`training`, `inference` or `collectives`. A phase ignores the keys that it does not use.",
    TRAINING,
    role=Role.SUBJECT,
    phases=ALL_PHASES,
)
IMPLEMENTATIONS = _declare(
    "implementations",
    text,
    "The ways of parallelising to compare, or `all`, which leaves out `mesh`, `tensorflow` and "
    "`script`. `pytorch` always has one worker.",
    "pytorch",
    role=Role.SUBJECT,
    phases=ALL_PHASES,
)
DATASETS = _declare(
    "datasets",
    text,
    "Names of datasets, `all`, paths, or `file.py:factory`.",
    "mnist-5k",
    role=Role.SUBJECT,
    phases=_WITH_A_MODEL,
)
MODELS = _declare(
    "models",
    text,
    "Names of built-in models, `all`, `hf://NAME`, a folder with a Hugging Face `config.json`, "
    "`timm://NAME`, `file.py:factory` or `package.module:factory`.",
    "lenet",
    role=Role.SUBJECT,
    phases=_WITH_A_MODEL,
)
SCRIPT = _declare(
    "script",
    text,
    "A training script and its arguments, for the `script` implementation, as in "
    "`train.py --batch-size {batch_size}`. A list is the words of one command.",
    role=Role.WORKLOAD,
    is_general=False,
    split=lambda command: [command],
)
PRETRAINED = _declare(
    "pretrained",
    boolean,
    "Whether a Hugging Face or timm model starts from its published weights. By default it does "
    "if it has any.",
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
)
LORA = _declare(
    "lora",
    whole_number(at_least=0, at_most=2**12),
    "The rank of LoRA adapters, which are then trained in place of the model's own weights. "
    "The default, and 0, is none.",
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
    split=spelling.numbers,
)
WEIGHTS = _declare(
    "weights",
    text,
    "Trained weights for `phase: inference`: a file with a state dict, or the folder of a study "
    "that had `save_weights`.",
    role=Role.WORKLOAD,
    phases=(INFERENCE,),
)
TOKENIZER = _declare(
    "tokenizer",
    text,
    "`hf://NAME`, a folder, or `words` for ddlbench's own word ids. The default is a Hugging Face "
    "model's own, and otherwise `words`.",
    role=Role.STUDY,
)
TRUST_REMOTE_CODE = _declare(
    "trust_remote_code",
    boolean,
    "Whether Python code from a Hugging Face model's repository or folder may be run.",
    False,
    role=Role.STUDY,
)
SYNTHETIC: Option[bool | str] = _declare(
    "synthetic",
    _synthetic,
    "`true` gives random tensors of the dataset's shape, and `jpeg` random image files.",
    False,
    role=Role.SUBJECT,
    phases=_WITH_A_MODEL,
)
SEQUENCE_LENGTH = _declare(
    "sequence_length",
    _SMALL_COUNT,
    "Tokens per sample, for text. The default is 70, or 128 for a Hugging Face model. For texts "
    "with labels, it is the length of the longest, up to 256. For translation, it is the length "
    "that 99% of the pairs fit.",
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
    split=spelling.numbers,
)
COLUMNS = _declare(
    "columns",
    _columns,
    "Which columns of a table to use, as in `{input: text, label: label}`. Each may be a list. "
    "For parallel text files they are languages. By default they are inferred.",
    role=Role.STUDY,
)
OBJECTIVE = _declare(
    "objective",
    choice("objective", [CLASSIFICATION, REGRESSION, CAUSAL_LM, SEQ2SEQ]),
    "`classification`, `regression`, `causal-lm` or `seq2seq`. By default it is inferred from the "
    "labels and the model.",
    role=Role.STUDY,
)
DATA_DIR = _declare(
    "data_dir",
    lambda value: str(spelling.path(value)),
    "The folder that holds the named datasets. The default is the site's, or else `data`.",
    role=Role.STUDY,
)

# The machine.

WORKERS = _declare(
    "workers",
    _SMALL_COUNT,
    "The total number of devices.",
    1,
    role=Role.SIZE,
    phases=ALL_PHASES,
    split=spelling.numbers,
)
WORKERS_PER_NODE = _declare(
    "workers_per_node",
    _SMALL_COUNT,
    "The default fills the fewest nodes evenly. `gpipe` is always on one node.",
    role=Role.SIZED_VARIANT,
    phases=ALL_PHASES,
    split=spelling.numbers,
)
DEVICE = _declare(
    "device",
    choice("device", ["auto", "cpu", "cuda"]),
    "`cpu`, or `cuda` (also for ROCm). `auto` is `cuda` if the site's compute nodes have GPUs.",
    "auto",
    role=Role.WORKLOAD,
    phases=ALL_PHASES,
    changes_updates=True,
)
THREADS = _declare(
    "threads",
    _SMALL_COUNT,
    "Cores per worker. The default is 1, or with a GPU its share of the node's cores, up to 8.",
    role=Role.WORKLOAD,
    phases=ALL_PHASES,
    split=spelling.numbers,
)
PRECISION = _declare(
    "precision",
    choice("precision", ["fp32", "bf16", "fp16", "int8"]),
    "`fp32`, or `bf16` or `fp16` through autocast. `fp16` uses loss scaling. In `bf16`, `fsdp` and "
    "`mesh` also gather their weights in that type. `int8` is only for `onnxruntime` and "
    "`tensorrt`.",
    "fp32",
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
)
COMPILE = _declare(
    "compile",
    boolean,
    "Whether to use `torch.compile`, or XLA for `tensorflow`.",
    False,
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
)
TUNED = _declare(
    "tuned",
    boolean,
    "Whether to apply ddlbench's tuning. `false` gives stock PyTorch.",
    True,
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
    changes_updates=True,
)
TF32 = _declare(
    "tf32",
    boolean,
    "Whether GPUs that have TF32 use it. On AMD's, that covers only matrix products. The default "
    "is `true` when tuned. Otherwise torch uses it only for convolutions on NVIDIA's.",
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
)
BACKEND = _declare(
    "backend",
    choice("backend", ["gloo", "nccl", "mpi"]),
    "The default is `gloo` on CPUs and `nccl` on GPUs. `mpi` needs Slurm and a framework that was "
    "built with it. Only `ddp` and `allreduce` accept `gloo` on GPUs.",
    phases=(TRAINING, COLLECTIVES),
    is_general=False,
)

# The size of a batch and the length of a run.

BATCH_SIZE = _declare(
    "batch_size",
    _LARGE_COUNT,
    "The global batch, or with `scaling: weak` each worker's batch. The default is the recipe's.",
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
    split=spelling.numbers,
)
SCALING = _declare(
    "scaling",
    choice("scaling", ["strong", "weak"]),
    "`strong` keeps the global batch as workers are added, and `weak` keeps each worker's.",
    "strong",
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
)
STEPS = _declare(
    "steps",
    _LARGE_COUNT,
    "The timed steps of a speed run. The default is 200 in inference. In training it is 20, and "
    "on a GPU as many more as take some seconds. Streamed data gets at least 20 per thread, "
    "because its loaders read ahead.",
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
    split=spelling.numbers,
)
WARMUP_STEPS = _declare(
    "warmup_steps",
    whole_number(at_least=0, at_most=10**9),
    "The untimed steps before those. The default is 5, and grows with a pipeline's depth and "
    "with the loaders' read-ahead.",
    role=Role.SIZED_VARIANT,
    phases=_WITH_A_MODEL,
    split=spelling.numbers,
)
EPOCHS = _declare(
    "epochs",
    _SMALL_COUNT,
    "Makes a convergence run of this length, instead of `steps`. The default is the recipe's.",
    role=Role.WORKLOAD,
    split=spelling.numbers,
)
TARGET = _declare(
    "target",
    spelling.decimal,
    "Makes a convergence run, and times it to this score. The default is the recipe's. Your own "
    "data has no default.",
    role=Role.WORKLOAD,
    split=spelling.decimals,
)
EVALS_PER_EPOCH = _declare(
    "evals_per_epoch",
    _SMALL_COUNT,
    "The default is 1. More evaluations give a finer time to target.",
    role=Role.WORKLOAD,
    split=spelling.numbers,
)
STOP_AT_TARGET = _declare(
    "stop_at_target",
    boolean,
    "By default every epoch is run, so that final accuracies can be compared.",
    role=Role.WORKLOAD,
)
#: Any of these makes a convergence run, and none can be combined with `steps`.
CONVERGENCE_KEYS = (EPOCHS.name, TARGET.name, EVALS_PER_EPOCH.name, STOP_AT_TARGET.name)

# The optimiser.

OPTIMIZER = _declare(
    "optimizer",
    choice("optimizer", ["sgd", "adamw"]),
    "`sgd` or `adamw`. The default is the recipe's. The other one starts from lr 0.1 (`sgd`), or "
    "from lr 0.001 and weight decay 0.01 (`adamw`).",
    role=Role.WORKLOAD,
    changes_updates=True,
)
CLIP = _declare(
    "clip",
    decimal_number(above=0),
    "The largest norm that the whole gradient may have. By default there is no clipping.",
    role=Role.WORKLOAD,
    changes_updates=True,
    split=spelling.decimals,
)
LR = _declare(
    "lr",
    decimal_number(above=0),
    "The learning rate. The default is the recipe's. A rate that you give is constant unless you "
    "also give `schedule`.",
    role=Role.WORKLOAD,
    split=spelling.decimals,
)
MOMENTUM = _declare(
    "momentum",
    decimal_number(at_least=0, below=1),
    "SGD's momentum, or AdamW's first beta. The default is the recipe's.",
    role=Role.WORKLOAD,
    split=spelling.decimals,
)
WEIGHT_DECAY = _declare(
    "weight_decay",
    decimal_number(at_least=0),
    "The default is the recipe's.",
    role=Role.WORKLOAD,
    split=spelling.decimals,
)
SCHEDULE = _declare(
    "schedule",
    choice("schedule", ["constant", "cosine", "step", INVERSE_SQRT]),
    "The learning rate's schedule: `constant`, `cosine`, `step` or `inverse-sqrt`. The default is "
    "the recipe's in a convergence run, and `constant` in a speed run.",
    role=Role.WORKLOAD,
)
LR_WARMUP = _declare(
    "lr_warmup",
    _LARGE_COUNT,
    "The steps over which `schedule: inverse-sqrt` raises the learning rate to `lr`. The default "
    "is the recipe's, or else 1,000. Other schedules ignore it.",
    role=Role.WORKLOAD,
    split=spelling.numbers,
)

# Keys that only some implementations use.

ACCUMULATION = _declare(
    "accumulation",
    _SMALL_COUNT,
    "Forward and backward passes per update, without a pipeline.",
    1,
    is_general=False,
    split=spelling.numbers,
)
COMPRESSION = _declare(
    "compression",
    choice("compression", ["none", *LOSSY_COMPRESSIONS]),
    "How gradients are compressed for sending: `none`, `fp16`, `bf16` or `powersgd`. `ddp` has "
    "them all, and `horovod` has `fp16`. All but the default, `none`, are lossy.",
    is_general=False,
)
POWERSGD_RANK = _declare(
    "powersgd_rank",
    # At ranks 1 and 2, torch's hook never recovers from a gradient that is zero.
    whole_number(at_least=3, at_most=2**10),
    f"The rank of `compression: powersgd`, from 3. The default is {USUAL_POWERSGD_RANK}.",
    is_general=False,
    split=spelling.numbers,
)
SHARDING = _declare(
    "sharding",
    choice("sharding", ["all", "node", "none"]),
    "Whether `fsdp` and `mesh` shard over `all` their data-parallel workers, within each `node`, "
    "or over `none`.",
    "all",
    is_general=False,
)
TENSOR_PARALLEL = _declare(
    "tensor_parallel",
    _SMALL_COUNT,
    "The number of workers among which `mesh` splits each layer. The default is 1.",
    is_general=False,
    split=spelling.numbers,
)
PIPELINE_PARALLEL = _declare(
    "pipeline_parallel",
    _SMALL_COUNT,
    "The number of workers along each pipeline of `mesh`. The default is 1.",
    is_general=False,
    split=spelling.numbers,
)
PIPELINE_SCHEDULE = _declare(
    "pipeline_schedule",
    choice("pipeline schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"]),
    "The schedule of `mesh`: `gpipe`, `1f1b`, `interleaved` or `zero-bubble`. The default is "
    "`1f1b`.",
    is_general=False,
)
ZERO_STAGE = _declare(
    "zero_stage",
    whole_number(at_least=0, at_most=3),
    "The ZeRO stage of `deepspeed`, from 0 to 3.",
    2,
    is_general=False,
    split=spelling.numbers,
)
OFFLOAD = _declare(
    "offload",
    boolean,
    "Whether `deepspeed` keeps the optimiser's state in the host's memory, and updates it there. "
    "By default it does not.",
    is_general=False,
)
MICROBATCHES = _declare(
    "microbatches",
    _SMALL_COUNT,
    "Micro-batches per global batch. The default depends on the pipeline's schedule and depth.",
    role=Role.SIZED_VARIANT,
    is_general=False,
    split=spelling.numbers,
)
LAYOUT = _declare(
    "layout",
    _layout,
    "The replicas of each pipeline stage, as in `3-1`. `straight` has one of each, and `auto` "
    "lets the partitioner choose.",
    "straight",
    is_general=False,
)
CUTS = _declare(
    "cuts",
    _cuts,
    "The first layer of each stage after the first, as in `[3, 7]`. A list of such lists "
    "multiplies. By default the partitioner chooses.",
    role=Role.SIZED_VARIANT,
    is_general=False,
    split=_lists_of_cuts,
)
CUTTER = _declare(
    "cutter",
    choice("cutter", [BY_TRACE, BY_BLOCKS]),
    "Whether the layers that `cuts` counts come from a `trace` of the model, or are its `blocks`. "
    "By default planning chooses.",
    is_general=False,
)
MEMORY_LIMIT = _declare(
    "memory_limit",
    spelling.bounded(spelling.size, above=0),
    "The memory per worker that the partitioner may use, as in `16GiB`. The default is the "
    "device's.",
    role=Role.SIZED_VARIANT,
    is_general=False,
)
CHECKPOINT = _declare(
    "checkpoint",
    choice("checkpoint", ["never", "except_last", "always"]),
    "Whether to recompute activations in the backward pass: `never`, `except_last` or `always`.",
    "never",
    is_general=False,
)
DEFERRED_BATCH_NORM = _declare(
    "deferred_batch_norm",
    boolean,
    "Whether `gpipe` takes BatchNorm's running statistics from whole batches.",
    False,
    is_general=False,
)
STAGE_DATA = _declare(
    "stage_data",
    boolean,
    "Whether to read the data from a copy on each node's own disk.",
    False,
    role=Role.WORKLOAD,
    phases=_WITH_A_MODEL,
)

# Keys of the whole study. study/parameters.py reads the lists in `collectives` and `exclude`.

COLLECTIVE_OPERATIONS = _declare(
    "collectives",
    choice("collective", OPERATIONS),
    "The operations that `phase: collectives` times. The default is all five.",
    role=Role.STUDY,
)
MAX_MESSAGE = _declare(
    "max_message",
    spelling.bounded(spelling.size, at_least=4, at_most=2**33),
    "The largest message that `phase: collectives` sends, in bytes or as in `16MiB`.",
    2**28,
    role=Role.STUDY,
)
REPEATS: Option[int | str] = _declare(
    "repeats",
    _repeats,
    "How many times each configuration is run. `auto` runs each twice, and then repeats those "
    "that can still change the answer.",
    3,
    role=Role.STUDY,
)
MARGIN = _declare(
    "margin",
    _margin,
    "The difference in speed that matters, as in `5%`. Configurations within it are equivalent.",
    DEFAULT_MARGIN,
    role=Role.STUDY,
)
BUDGET = _declare(
    "budget",
    _budget,
    "The device time, as in `20h`, within which `repeats: auto` may add repeats, and which a "
    "search never exceeds. A bare number is seconds.",
    role=Role.STUDY,
)
AUTOTUNE = _declare(
    "autotune",
    boolean,
    "Whether to search for the best configuration, as `ddlbench tune` does. It needs a `budget`.",
    False,
    role=Role.STUDY,
)
SEED = _declare(
    "seed",
    whole_number(at_least=0, at_most=2**32),
    "Repeat `r`, counted from 0, has the seed `10000 * seed + r`.",
    0,
    role=Role.STUDY,
)
EXCLUDE = _declare(
    "exclude",
    text,
    "Combinations to leave out, as in `[{implementation: gpipe, workers: [4, 8]}]`.",
    role=Role.STUDY,
)
TIMEOUT = _declare(
    "timeout",
    spelling.bounded(spelling.seconds, above=0),
    "The time limit of each run, as in `90`, `10min` or `1:30:00`. By default there is none.",
    role=Role.STUDY,
)
STALL_TIMEOUT = _declare(
    "stall_timeout",
    spelling.bounded(spelling.seconds, above=0),
    "A run that makes no progress for this long ends as `timeout`. A bare number is seconds.",
    1800.0,
    role=Role.STUDY,
)
PACK = _declare(
    "pack",
    boolean,
    "`true` puts all runs of one size into one job. `false` submits jobs even from inside an "
    "allocation that could hold the study.",
    role=Role.STUDY,
)
EACH_NODE = _declare(
    "each_node",
    boolean,
    "Whether to repeat each one-node run on every node, to find slow nodes.",
    False,
    role=Role.STUDY,
)
SAVE_WEIGHTS = _declare(
    "save_weights",
    boolean,
    "Whether each run writes `weights.pt`, with the uncut model's names. Finished runs that have "
    "no such file run again.",
    False,
    role=Role.STUDY,
)
SAVE_EVERY = _declare(
    "save_every",
    spelling.bounded(spelling.seconds, above=0),
    "The training time between resumable checkpoints, as in `30min`. A run that is stopped then "
    "continues from its last one. By default none are saved.",
    role=Role.STUDY,
)
VERIFY = _declare(
    "verify",
    boolean,
    "Whether to check each run's updates against serial training of the same model, and an "
    "inference engine's outputs against torch's.",
    True,
    role=Role.STUDY,
)
BREAKDOWN = _declare(
    "breakdown",
    boolean,
    "Whether a study with more than one worker profiles its models, so that the report can "
    "separate compute from communication and show predictions.",
    True,
    role=Role.STUDY,
)
TRACE = _declare(
    "trace",
    boolean,
    "Whether each pipeline gets one more short run, for the report's timeline.",
    False,
    role=Role.STUDY,
)
MEMORY_RUN = _declare(
    "memory_run",
    boolean,
    "Whether each configuration gets one more untimed run, whose CPU memory can be compared.",
    False,
    role=Role.STUDY,
)
PROFILE = _declare(
    "profile",
    boolean,
    "Whether each configuration gets one more short run under torch.profiler. It leaves a trace "
    "for each rank in `profiler/`.",
    False,
    role=Role.STUDY,
)
