"""The fields of the records that tasks leave. docs/results.md explains the figures."""

from typing import Required, TypedDict

#: The site, hardware, software versions and variables of a run, by name.
Environment = dict[str, str | int | None]


class CurvePoint(TypedDict, total=False):
    """One line of metrics.jsonl. It has the evaluation's fields only if there was one.

    A pretrained model's curve begins with a point at step 0, which has no training loss.
    """

    step: int
    epoch: float
    samples: int
    seconds: float
    train_loss: float
    joules: float | None
    eval_samples: int
    eval_loss: float
    score: float
    accuracy: float
    perplexity: float
    bleu: float
    bleu_signature: str


class StageFigures(TypedDict):
    """One pipeline stage during the timed window."""

    stage: int
    replicas: int
    busy_seconds: float
    idle_seconds: float
    sent_bytes: int
    peak_memory_bytes: int | None


class TimelineSpan(TypedDict):
    """One pass or update of one pipeline stage."""

    stage: int
    kind: str
    batch: int
    microbatch: int
    start_seconds: float
    end_seconds: float


class CollectiveTiming(TypedDict):
    """One collective operation at one message size."""

    collective: str
    bytes: int
    seconds: float
    algorithm_bytes_per_second: float
    bus_bytes_per_second: float


class Verdict(TypedDict, total=False):
    """The comparison of one configuration with serial training. See core/verdicts.py."""

    verified: Required[bool | None]
    reason: str | None
    implementation: str
    model: str
    workers: int
    layout: str | None
    #: The settings of the variant that was checked, in words.
    settings: str
    error: float | None
    limit: float
    steps: int
    tensors: int
    seconds: float
    #: What was compared, in words. Verdicts of version 0.1.0 lack this.
    checked: str
    #: Whether the updates are known to differ from the serial ones, though not by a fault.
    differs: bool
    #: Whether it is about compressed gradients or rounded outputs. A pass then allows their loss.
    is_lossy: bool
    #: Whether the check crashed or ran out of time. It is then tried again.
    is_incomplete: bool


class NodeFindings(TypedDict):
    """What one rank of the doctor's task found on its node. It is stored as findingsRANK.json."""

    host: str
    python: str
    torch: str
    torchvision: str | None
    built_for_gpus: bool
    #: The version of ROCm that torch was built for, if any.
    rocm: str | None
    gpus: list[str]
    #: The network adapters that NCCL could use without TCP, such as mlx5_0 or cxi0.
    rdma_adapters: list[str]
    #: The reason, by the name of each implementation or package that cannot be imported.
    missing: dict[str, str]
    data: bool
    scratch: bool | None


class LinkFindings(TypedDict):
    """What the doctor's task measured between two nodes. The rates are in bytes per second."""

    backend: str
    #: What each node sends in an all-reduce by that backend.
    all_reduce_rate: float
    #: The interfaces that Gloo uses. The other backends make their own choice.
    in_use: list[str]
    #: The rate of one TCP stream, by the name of each interface that joins the nodes.
    tcp_rates: dict[str, float]
    #: The rate that the hardware states, for those interfaces and for each active RDMA port.
    nominal_rates: dict[str, float]


class CutOff(TypedDict):
    """What stopped a run that can be continued. It becomes the outcome if the run is given up."""

    status: str
    reason: str


class Outcome(TypedDict, total=False):
    """A task's result.json. While the task runs, started.json holds the fields known so far."""

    status: str
    reason: str | None

    # Where and when it ran.
    job_id: str | None
    commit: str | None
    started_at: float
    ended_at: float
    resources: dict[str, str]
    environment: Environment
    environment_id: str
    platform_id: str
    #: A digest of the software alone. Results of version 0.1.0 lack it.
    software_id: str
    hosts: list[str]
    interface: str | None
    #: What NCCL says that it used between the ranks, such as "P2P, NET/IB". "NET/Socket" is TCP.
    #: It is None if NCCL was not used, or did not say. See core/transports.py.
    transport: str | None
    variables: dict[str, str]
    data_fingerprint: str
    oversubscribed: bool

    # How the model was arranged.
    tuning: str | None
    #: Whether TF32 was in effect. It is None on a CPU, and where only convolutions used it.
    tf32: bool | None
    layout: str
    cuts: list[int]
    parameters: int
    #: The commit on the hub that a library's model came from.
    model_revision: str | None
    #: An inference engine with its version, and the execution provider that ran the graph.
    engine: str
    provider: str
    #: The share of its convolutions and matrix products that are in integers.
    int8_share: float | None

    # Speed.
    samples: int
    timed_seconds: float
    samples_per_second: float
    tokens_per_second: float | None
    step_seconds: float
    data_wait_seconds: float
    #: How many cores read or decoded the inputs, over all ranks. It is None without loaders.
    loader_cores: int | None
    updates: int
    training_seconds: float
    setup_seconds: float
    #: The evidence that something outside the run slowed it down, if there is any.
    disturbed: str | None
    #: Why it was run a second time, if the first time gave a result too.
    repeated_because: str
    #: The supervisor adds this to started.json.
    cut_off: CutOff
    #: How many times it resumed from a checkpoint. Only a run with `save_every` has these two.
    restarts: int
    #: Which checkpoints it could not use, and why.
    restart_note: str | None
    eval_seconds: float | None
    latency_p50_seconds: float
    latency_p95_seconds: float
    latency_p99_seconds: float
    stages: list[StageFigures]

    # Learning.
    train_loss: float | None
    eval_loss: float | None
    eval_samples: int | None
    score: float | None
    #: Why an inference run has no score.
    score_reason: str | None
    #: A pretrained model's score before it was trained.
    initial_score: float | None
    accuracy: float | None
    perplexity: float | None
    #: Only an evaluated translation has these two. The second is how sacrebleu names its settings.
    bleu: float
    bleu_signature: str
    seconds_to_target: float | None
    samples_to_target: int | None
    loss_scale: float | None

    # What it used.
    peak_memory_bytes: int
    peak_reserved_bytes: int | None
    memory_kind: str
    flops_per_second: float | None
    share_of_peak: float | None
    gpu_utilisation: float | None
    power_watts: float | None
    energy_joules: float | None
    joules_to_target: float | None

    # Only a script's run has these. Its batch is not always the study's.
    global_batch: int
    samples_per_step: float
    samples_per_epoch: int | None
    #: "observed" or "assumed".
    samples_source: str
    samples_note: str | None
    # Only a trace has this.
    timeline: list[TimelineSpan]
    # Only a run of collectives has this.
    measurements: list[CollectiveTiming]
    # Only the doctor's task has this. It names the backend and the interface.
    all_reduce: str
    # The doctor's task has this if it ran on two nodes.
    link: LinkFindings
    # Only a verification task has these. They mean the same as in a Verdict.
    verified: bool | None
    error: float | None
    limit: float | None
    steps: int | None
    tensors: int | None


class Prices(TypedDict, total=False):
    """What one device-hour costs at a site."""

    price: float | None
    currency: str | None
    billing_units: float | None


class PlanRecord(TypedDict, total=False):
    """A study folder's plan.json."""

    #: The paths of the current study's tasks.
    tasks: Required[list[str]]
    site: str
    #: By site, because a folder may keep results from a site that the study named earlier.
    prices: dict[str, Prices]
    #: A digest of everything that the plan was made from.
    inputs: str
    margin: float
    #: Whether `repeats: auto` may add tasks.
    has_auto_repeats: bool
    #: Why it has added no more although an answer is undecided, as a sentence.
    why_stopped: str | None
    #: Whether a search chooses the tasks. See core/search_record.py.
    is_autotuned: bool
