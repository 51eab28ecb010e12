"""Trying a model, its loss and its metric on real samples, before anything is submitted.

Only planning does this. What it finds is stored with each task: see core/behaviour.py.

    trial.py        the samples, and the model on real or on meta tensors
    calling.py      how the model is called, and what its loss is given
    weighting.py    how the losses of the parts of a batch make up that of the whole
    pooling.py      how the metric is taken over the whole held-out set
    traits.py       what some implementations cannot do with this model

A fault in the user's code is raised as a `Fault`, with its file and line.
"""
