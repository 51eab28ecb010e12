"""Training a torch model's twin in TensorFlow, under MultiWorkerMirroredStrategy.

    torch model --translation--> Program --network--> TensorFlow operations --trainer--> updates

Only library.py, and the files that import it, load TensorFlow. Planning uses none of those.
"""
