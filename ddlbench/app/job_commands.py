"""The commands that look after a study's jobs. They follow the conventions of commands.py."""

import sys
from argparse import Namespace

from ddlbench.core import folder as folders
from ddlbench.core import paths


def status(arguments: Namespace) -> int:
    """show how far a study has come; this changes nothing"""
    from ddlbench.analysis import outcomes
    from ddlbench.app.status import (
        failed_replacements,
        jobs_table,
        search_progress,
        unrecorded_outcomes,
    )
    from ddlbench.launch import takeover
    from ddlbench.launch.queue import Queue, is_this_process_in

    queue = Queue(paths.absolute(arguments.folder))
    if any(map(is_this_process_in, queue.report_jobs)):
        queue.settle()  # A report job that version 0.1.0 has queued relies on this.
        runs = outcomes.brief(queue.folder)
    else:
        runs = outcomes.brief(queue.folder, unrecorded_outcomes(queue))
    print(outcomes.tally(runs))
    if folders.planned_repeating(queue.folder).is_autotuned:
        print(search_progress(queue))
    if queue.trouble:
        print(f"Slurm does not answer: {queue.trouble}", file=sys.stderr)
    if note := takeover.note_on_original(queue):
        print(note)
    if moved := [job for job in queue.jobs if job.moved_to]:
        print(
            f"WARNING: the folder has moved from {moved[0].folder}, where its jobs will work. "
            "Move it back, or run the study again to replace them."
        )
    for sentence in failed_replacements(queue.folder):
        print(f"WARNING: {sentence}")
    for table in (jobs_table(queue.jobs), outcomes.problems(runs)):
        if table.rows:
            print(f"\n{table}")
    return 0


def cancel(arguments: Namespace) -> int:
    """stop a study's jobs; finished runs are kept"""
    from ddlbench.analysis.labels import counted
    from ddlbench.app import cancelling
    from ddlbench.launch import takeover
    from ddlbench.launch.queue import Queue

    folder = paths.absolute(arguments.folder)
    cancelled = cancelling.cancel(folder, "cancelled by ddlbench cancel")
    if cancelled.has_stopped_driver:
        print("Stopped the process that was running the study.")
    is_search = folders.planned_repeating(folder).is_autotuned
    also = ", and any trials or profiles of the search" if is_search else ""
    print(f"Cancelled {counted(cancelled.runs, 'run')}{also}.")
    if note := takeover.note_on_original(Queue(folder)):
        print(note)
    return 0


def finish(arguments: Namespace) -> int:
    """what a detached study's last job does: continue or repeat runs, or else report"""
    from ddlbench.app import workflow

    folder = paths.absolute(arguments.folder)
    folders.plan(folder)  # This reports a folder that holds no study.
    if page := workflow.finish(folder):
        print(f"Report: {page}")
    return 0
