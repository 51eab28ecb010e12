"""The table of a study's open jobs. It loads nothing heavy, so that `status` is quick."""

from collections import Counter
from collections.abc import Sequence

from ddlbench.analysis.tables import Table
from ddlbench.launch.queue import OpenJob

#: With more jobs than this, those that are in the same state share a line.
MOST_JOBS_LISTED = 30


def jobs_table(jobs: Sequence[OpenJob]) -> Table:
    if len(jobs) <= MOST_JOBS_LISTED:
        return Table([{"job": job.name, "id": job.job_id, "state": job.detail} for job in jobs])
    counts = Counter(job.detail for job in jobs)
    return Table([{"jobs": count, "state": state} for state, count in counts.most_common()])
