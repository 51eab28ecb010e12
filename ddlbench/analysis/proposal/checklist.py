"""Whether the evidence meets CSC's requirements for Roihu's gpularge partition."""

from collections.abc import Sequence

from ddlbench.analysis.labels import listed
from ddlbench.analysis.proposal import description
from ddlbench.analysis.proposal.description import devices
from ddlbench.analysis.proposal.request import DEFAULT_THRESHOLD
from ddlbench.analysis.proposal.sizes import Scaling, Size

NODE_COUNTS_WANTED = 3


def flaws_of_the_input(scaling: Scaling) -> list[str]:
    """Only a script can have these, because it brings its own data."""
    flaws = []
    if any(it.run.outcome.get("samples_source") == "assumed" for it in scaling.sound):
        flaws.append(
            "The script's samples could not be counted, so its batch is assumed to be the study's. "
            "If it is not, the speed-ups and efficiencies are wrong."
        )
    epochs = [f"{count:,}" for it in scaling.sound if (count := it.run.samples_per_epoch)]
    if len(set(epochs)) > 1:
        flaws.append(
            f"An epoch has {listed(list(dict.fromkeys(epochs)))} samples, depending on the size, "
            "so a higher speed-up need not shorten it. The script may lack a DistributedSampler."
        )
    return flaws


def requirements(scaling: Scaling, proposed: Size) -> list[tuple[str, bool, str]]:
    """Each of Roihu's, whether it is met, and by what. A node count stands for its largest size."""
    by_nodes: Sequence[Size] = list({it.config.nodes: it for it in scaling.sound}.values())
    first = by_nodes[0]
    efficiencies = {
        it.config.nodes: it.rate / first.rate * first.config.nodes / it.config.nodes
        for it in by_nodes[1:]
    }
    shares = [f"{share:.1%} on {nodes:,} nodes" for nodes, share in efficiencies.items()]
    batches = sorted({it.run.global_batch or 0 for it in by_nodes})
    flaws = flaws_of_the_input(scaling)
    utilisations = [scaling.utilisation(size) for size in by_nodes]
    script = description.job_script(proposed.run) or ""
    return [
        (
            f"{NODE_COUNTS_WANTED} or more node counts, with the wall time of each",
            len(by_nodes) >= NODE_COUNTS_WANTED,
            f"measured on {listed([f'{it.config.nodes:,}' for it in by_nodes])}",
        ),
        (
            "the same input at each",
            len(batches) == 1 and not flaws,
            " ".join([f"The global batch is {listed([f'{it:,}' for it in batches])}.", *flaws]),
        ),
        (
            f"{DEFAULT_THRESHOLD:.0%} efficiency against the fewest nodes",
            bool(efficiencies) and min(efficiencies.values()) >= DEFAULT_THRESHOLD,
            f"{', '.join(shares)}, against {devices(first)}" if shares else "only one node count",
        ),
        (
            "GPU utilisation",
            None not in utilisations,
            "in the table of measurements" if any(utilisations) else "it was not measured",
        ),
        ("a description of the parallelisation", True, "above"),
        (
            "a job script",
            "#SBATCH" in script,
            "above" if "#SBATCH" in script else "the study folder has no script for Slurm",
        ),
    ]
