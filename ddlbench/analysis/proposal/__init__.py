"""The evidence for an allocation request: how a training scales, and what it costs at each size.

request.py reads what is asked, series.py chooses the runs, sizes.py works out the figures, and
page.py puts them into words.
"""
