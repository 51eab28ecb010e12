"""The search of `ddlbench tune`. docs/tune.md explains it, and rounds.py is where to start.

study/search_space.py lists what it may choose from, and advisor/tuner.py chooses.
"""
