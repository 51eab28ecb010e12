"""Datasets in the forms that people have them, converted to the few forms that a job reads.

    prepare.py      decides what an entry of `datasets` means. Start here
    formats.py      the registry of file formats, each of which has a file of its own
    store.py        the prepared data in a study folder

To add a file format, write its reader in a new file, and list that in formats.py.
"""
