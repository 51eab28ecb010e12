"""How the exported script differs from the benchmarked run, apart from its subject's warnings."""

from ddlbench.analysis.labels import listed
from ddlbench.export import inputs
from ddlbench.export.subject import Subject
from ddlbench.study.sites import Site


def of(subject: Subject, site: Site) -> list[str]:
    task, config = subject.task, subject.config
    notes = []
    if config.epochs:
        notes.append("The script only trains. It does not evaluate on the held-out set.")
    if subject.steps < subject.planned_steps:
        notes.append(
            f"The run stopped at its target, after {subject.steps:,} of {subject.planned_steps:,} "
            "steps. By default the script stops after the same step, whatever its score."
        )
    if task.save_every:
        notes.append("It saves only the final weights, and cannot resume as `save_every` does.")
    if config.stage_data:
        notes.append("It reads the data where it lies. `stage_data` copied it to each node.")
    is_in_parts = subject.uses_fsdp or subject.is_pipeline or subject.mesh.tensor > 1
    library = task.model.library
    if library and library.library == "transformers" and (is_in_parts or config.zero_stage == 3):
        notes.append(
            "Each worker first builds the whole model in the host's memory. In the study, each "
            "built only its own part."
        )
    if subject.is_pipeline and task.data.kind == "files":
        notes.append("The first stage decodes the images without borrowing other stages' cores.")
    if config.device == "cuda":
        if config.tuned and task.data.kind in ("arrays", "noise"):
            notes.append("It copies each batch to the GPU. The study kept small datasets there.")
        notes.append("Exported scripts have never been run on a real GPU.")
    if config.backend == "mpi":
        notes.append("`backend: mpi` needs job.sbatch, not torchrun.")
    variables = [it for code in inputs.users_code(subject) for it in code.inputs if it[0] == "$"]
    if variables:
        notes.append(f"Your code reads {listed(sorted(set(variables)))}, which must stay as now.")
    if site.name != task.site:
        notes.append(f"The run was on the site {task.site}, but job.sbatch is for {site.name}.")
    return notes
