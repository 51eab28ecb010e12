"""Turning a plan into jobs, and following them until they end.

execution.py leads. It groups tasks into jobs (jobs.py), has their scripts written (scripts.py), and
submits them to the study's queue (queue.py). Whatever depends on where the jobs run is asked of a
`Launcher` (launcher.py). launchers.py lists those that exist.
"""
