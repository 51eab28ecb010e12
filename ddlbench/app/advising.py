"""`ddlbench advise`. It predicts from a profile, or with `--hardware` from data sheets."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from ddlbench.advisor.search import Question
from ddlbench.analysis import advice, hardware_advice, results
from ddlbench.core import folder as folders
from ddlbench.core import paths
from ddlbench.core.errors import InputError
from ddlbench.core.records import Record

Printer = Callable[[Sequence[object]], None]


def advise(arguments: Namespace, changes: dict[str, object], print_section: Printer) -> int:
    """`changes` are the keys of --set."""
    question = advice.question(arguments.workers, arguments.bandwidth, arguments.scaling)
    source = paths.expanded(arguments.study)
    is_folder = folders.is_study(source)
    if arguments.hardware is not None or not (arguments.out or is_folder):
        return _for_hardware(arguments, changes, question, print_section)
    links = [paths.absolute(path) for path in arguments.links]
    folder = paths.expanded(arguments.out or arguments.study)
    if arguments.out:
        from ddlbench.app import workflow
        from ddlbench.study.parameters import Study

        study = Study.load(arguments.study, **changes)
        _with_links(question, links, None)  # A bad file is reported before anything is submitted.
        with redirect_stdout(sys.stderr if arguments.format == "json" else sys.stdout):
            workflow.profile(study, folder)
    elif changes:
        raise InputError("--set changes a study, so it needs --out DIR or --hardware NAME")
    runs = results.stored_runs(folder)
    if runs:
        question = _with_links(question, links, runs[0].config.device)
    rankings = advice.rankings(runs, question)
    if not rankings:
        raise InputError("only training is predicted, and this study has none")
    for ranking in rankings:
        if ranking.reason:
            print(f"No prediction for {ranking.title}: {ranking.reason}.", file=sys.stderr)
        elif arguments.format == "text":
            print_section(ranking.section())
    if arguments.format == "json":
        _print_json([record for ranking in rankings for record in ranking.records()])
    return 0 if any(ranking.has_choices for ranking in rankings) else 1


def _for_hardware(
    arguments: Namespace, changes: dict[str, object], question: Question, print_section: Printer
) -> int:
    from ddlbench.study import appraisal, hardware_files, scripts, sites
    from ddlbench.study.parameters import Study, study_in

    source = paths.absolute(arguments.study)
    earlier = source if folders.is_study(source) else None
    study = (earlier and study_in(earlier, changes)) or Study.load(arguments.study, **changes)
    if arguments.out and folders.is_study(paths.absolute(arguments.out)):
        earlier = paths.absolute(arguments.out)
    name = sites.read(study.site).hardware if arguments.hardware is None else arguments.hardware
    if name is None:
        raise InputError(
            f"{arguments.study} is not a study folder. To profile a study, add --out DIR. To "
            f"predict without that, add --hardware with one of {', '.join(hardware_files.names())}"
        )
    hardware = hardware_files.read(name)
    question = _with_links(question, [paths.absolute(path) for path in arguments.links], "cuda")
    with redirect_stdout(sys.stderr):  # The user's own code may print.
        appraisals = appraisal.appraise(study, hardware, question, earlier)
    if study.script:
        print(f"No prediction for the script: {scripts.NOT_PREDICTABLE}.", file=sys.stderr)
    if arguments.format == "json":
        for note in (it for each in appraisals for it in hardware_advice.unpredicted_notes(each)):
            print(note, file=sys.stderr)
        _print_json(hardware_advice.records(appraisals))
    else:
        for section in hardware_advice.sections(appraisals):
            print_section(section)
    return 0 if any(it.candidates for it in appraisals) else 1


def _with_links(question: Question, files: Sequence[Path], device: str | None) -> Question:
    if not files:
        return question
    from ddlbench.study import link_files

    links = tuple(timing for file in files for timing in link_files.read(file, device))
    if question.bandwidth and any(timing.kind == "between" for timing in links):
        raise InputError("--bandwidth and --links both give the link between nodes; keep one")
    return replace(question, links=links)


def _print_json(records: list[Record]) -> None:
    print(json.dumps(records, indent=1))
