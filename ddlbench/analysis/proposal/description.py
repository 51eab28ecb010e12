"""How one size was parallelised, in words, and the job script that ran it."""

from ddlbench.analysis import labels, learning
from ddlbench.analysis.labels import counted, joined
from ddlbench.analysis.proposal.sizes import Size
from ddlbench.analysis.results import StoredRun
from ddlbench.core import options
from ddlbench.core.script import is_script
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.own_keys import changes


def sentences(size: Size) -> list[str]:
    run, config = size.run, size.config
    if is_script(config):
        took = "is assumed to take" if run.outcome.get("samples_source") == "assumed" else "took"
        paragraphs = [
            f"The applicant's own script, {config.model}, ran unmodified with one process for each "
            f"device. It chooses how to parallelise. A step {took} {size.samples_per_step:,g} "
            "samples. Its updates were not verified."
        ]
    else:
        paragraphs = [joined(_implementation(run), _arrangement(run), _work(run), separator=" ")]
    return [*paragraphs, _machine(run)]


def _implementation(run: StoredRun) -> str:
    config = run.config
    description = IMPLEMENTATIONS.get(config.implementation)
    if description is None:  # The folder has outlived the package that added it.
        return f"The implementation is {config.implementation}."
    settings = {name: labels.as_setting(it) for name, it in changes(config).items()}
    text = f"The implementation is {config.implementation} ({description.summary})"
    return joined(text, labels.in_words(settings), separator=", with ") + "."


def _arrangement(run: StoredRun) -> str | None:
    config, mesh = run.config, run.mesh
    if config.workers == 1:
        return None
    description = IMPLEMENTATIONS.get(config.implementation)
    shards = description.mesh(config).shards if description else 1
    slices = config.value_of(options.TENSOR_PARALLEL) or 1
    parts = []
    if mesh.stages > 1:
        parts.append(
            f"The model is cut into a pipeline of {mesh.stages} stages, which pass activations "
            "and their gradients to each other."
        )
    if slices > 1:
        parts.append(f"Each layer is split among {slices} devices (tensor parallelism).")
    if max(mesh.replicas) > 1:
        is_even = len(set(mesh.replicas)) == 1
        count = f"{mesh.replicas[0]:,}" if is_even else f"its stages' {mesh.name}"
        parts.append(
            f"Each batch is shared among {count} replicas, which combine their gradients at every "
            "step (data parallelism)."
        )
    if shards > 1:
        parts.append(f"The training state is sharded over {shards:,} of them.")
    if config.backend:
        parts.append(f"The devices communicate through {config.backend}.")
    return " ".join(parts)


def _work(run: StoredRun) -> str:
    config = run.config
    parameters = run.outcome.get("parameters")
    model = f"The model has {parameters:,} parameters. It" if parameters else "The model"
    text = (
        f"{model} is trained in {config.precision} with {config.optimizer}, at a global batch of "
        f"{config.global_batch:,}."
    )
    if learning.is_stale(run):
        text += " Its gradients are computed with stale weights, so it may need more steps."
    if run.is_lossy:
        text += (
            " Its gradient compression is lossy, so its weights are not those of serial "
            "training, and it may need more steps."
        )
    elif run.verified:
        text += " Its updates were verified against serial training."
    return text


def _machine(run: StoredRun) -> str:
    config, environment = run.config, run.environment
    device = environment.get("gpu") if config.device == "cuda" else environment.get("cpu")
    description = IMPLEMENTATIONS.get(config.implementation)
    engine = "torch"
    if description and description.package and not description.runs_on_torch:
        engine = description.package
    facts = [
        f"It ran on site {run.site}",
        f"on {device}" if device else None,
        f"with {counted(config.threads, 'core')} for each worker",
        f"and {engine} {environment[engine]}" if engine in environment else None,
    ]
    transport = run.outcome.get("transport")
    return f"{joined(*facts)}." + (f" NCCL used {transport}." if transport else "")


def job_script(run: StoredRun) -> str | None:
    """The latest stored script that launches this run."""
    scripts = sorted(run.study_folder.glob("jobs/*.sbatch"), key=lambda it: -it.stat().st_mtime)
    texts = (script.read_text(encoding="utf-8", errors="replace") for script in scripts)
    return next((text for text in texts if run.task.path in text), None)


def devices(size: Size) -> str:
    config = size.config
    device = "GPU" if config.device == "cuda" else "CPU worker"
    return f"{counted(config.workers, device)} on {counted(config.nodes, 'node')}"
