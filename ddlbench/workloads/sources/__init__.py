"""Datasets in the forms that people have them, converted to the few forms that a job reads.

    prepare.py      decides what an entry of `datasets` means. Start here
    formats.py      the registry of file formats, each of which has a file of its own
    tree.py         a folder as a list of files; tars.py and zips.py do the same for archives
    labels.py       classes, masks and targets, whichever format they came in
    imagesets.py    image files with labels, whichever layout they came in
    store.py        the prepared data in a study folder

To add a file format, write its reader in a new file, and list that in formats.py.
"""
