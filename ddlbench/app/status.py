"""What `status` shows of a study's jobs. It loads nothing heavy, so that it is quick."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ddlbench.analysis.tables import Table
from ddlbench.core import folder as folders
from ddlbench.core import records, search_record
from ddlbench.core.lock import is_driven
from ddlbench.core.outcomes import Outcome
from ddlbench.core.tasks import RunTask, load_task
from ddlbench.launch import continuation, endings
from ddlbench.launch.queue import OpenJob, Queue

#: With more jobs than this, those that are in the same state share a line.
MOST_JOBS_LISTED = 30


def jobs_table(jobs: Sequence[OpenJob]) -> Table:
    if len(jobs) <= MOST_JOBS_LISTED:
        return Table([{"job": job.name, "id": job.job_id, "state": job.detail} for job in jobs])
    counts = Counter(job.detail for job in jobs)
    return Table([{"jobs": count, "state": state} for state, count in counts.most_common()])


def failed_replacements(study: Path) -> list[str]:
    """A sentence for each finished run that was to run again, as for its weights, and did not."""
    planned = set(folders.plan(study)["tasks"])
    sentences = []
    for result in sorted(study.glob(f"{RunTask.subfolder}/*/{records.REPLACEMENT}/result.json")):
        task_folder = result.parents[1]
        if str(task_folder.relative_to(study)) not in planned:
            continue
        task, outcome = load_task(task_folder), folders.outcome(result.parent)
        if outcome["status"] not in records.FINISHED and not task.is_done(study):
            sentences.append(
                f"{task.title}: its new attempt ended as {outcome['status']} "
                f"({outcome.get('reason')}). The earlier result is kept, and `run` tries again."
            )
    return sentences


def search_progress(queue: Queue) -> str:
    record = search_record.read(queue.folder)
    if queue.is_detached or is_driven(queue.folder):
        state = "It goes on."
    else:
        state = search_record.shortfall_in_words(record) or "It is over."
    return f"{search_record.spending_in_words(record)} {state}"


def unrecorded_outcomes(queue: Queue) -> dict[str, Outcome]:
    """Ask for the jobs' states. By task, return what a driver would record for those that ended."""
    ended = queue.refresh()
    has_driver = queue.is_detached or is_driven(queue.folder)
    queued = queue.task_paths
    outcomes = {}
    for job, state in ended:
        assert state.ending
        ending = endings.of_ended_job(job, state.ending)
        going_on = continuation.after(job, state).tasks if has_driver else []
        for path in set(job.tasks) - queued:
            task_folder = queue.folder / path
            if records.is_finished(task_folder):
                continue
            if path in going_on:
                outcomes[path] = Outcome(status="pending")
            elif not records.has_outcome(task_folder):
                status, reason = endings.for_task(ending, task_folder)
                outcomes[path] = Outcome(status=status, reason=reason)
    return outcomes
