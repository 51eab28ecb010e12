"""job.sbatch, which asks the study's site for what the benchmarked run had."""

import shlex
from dataclasses import replace
from pathlib import Path

from ddlbench.core.errors import InputError
from ddlbench.export.code import render
from ddlbench.export.subject import Subject
from ddlbench.launch import launchers, scripts
from ddlbench.launch.jobs import Job
from ddlbench.study import stored
from ddlbench.study.sites import Site

#: A study's job has its name and its log within the study. The exported job gets its own.
_OF_THE_STUDY = ("--job-name=ddlbench-", '--output="', "--open-mode=")


def site_of(subject: Subject) -> Site:
    """The study's site, as its file and its scheduler describe it today."""
    name = str(stored.planned_keys(subject.study).get("site", "local"))
    try:
        return launchers.describe_site(name, count_gpus=subject.config.device == "cuda")
    except InputError as error:
        raise InputError(f"the job script needs the study's site, {name}: {error}") from None


def script(subject: Subject, site: Site, folder: Path) -> str:
    # The run may have been tied to a node, or have copied its data to the nodes' own disks.
    task = replace(subject.task, node=None, scratch=None)
    launcher = launchers.for_site(site)
    job = Job(site, [task])
    setup, python = scripts.setup_and_python(site, task, folder, subject.study)
    starter = [word for word in launcher.rank_starter(job, task) if word != "--label"]
    header = launcher.job_header(job, folder)
    if header:
        # To sbatch, % begins a pattern such as %j. The site's own options come later, and so win.
        log = str(folder).replace("%", "%%").replace('"', '\\"') + "/train-%j.log"
        own = ["#SBATCH --job-name=train", f'#SBATCH --output="{log}"']
        sites_own = [f"#SBATCH {option}" for option in site.sbatch_options]
        header = own + [
            line
            for line in header
            if line in sites_own or not line.removeprefix("#SBATCH ").startswith(_OF_THE_STUDY)
        ]
    facts = {
        "config": subject.config,
        "header": header,
        "submit": launcher.command,
        "folder": shlex.quote(str(folder)),
        "setup": setup,
        "starter": shlex.join(starter),
        "python": shlex.join(python),
    }
    return render("job.sbatch", facts)
