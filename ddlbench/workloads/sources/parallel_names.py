"""What the names of parallel text files say: their language, and the split that they belong to."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ddlbench.workloads.sources.contents import TRAIN_NAMES, Request

#: In the order in which they are preferred. WMT and IWSLT have words of their own.
HELD_OUT_WORDS = ("val", "valid", "validation", "dev", "newsdev")
TEST_WORDS = ("test", "testing", "newstest", "tst", "devtest", "eval")
_SPLIT_WORDS = (*TRAIN_NAMES, *HELD_OUT_WORDS, *TEST_WORDS)

_SPLIT = "|".join(_SPLIT_WORDS)
#: Without a dot before it, a language is harder to tell from any other word, so fewer are taken.
_SHORT_LANGUAGE = "(?P<language>[a-z]{2}|src|tgt|trg|source|target)"
_FORMS = (
    # train_en.txt
    rf"(?P<folder>.*/)?(?P<stem>{_SPLIT})[-_]{_SHORT_LANGUAGE}\.txt",
    # OpenNMT's src-train.txt
    rf"(?P<folder>.*/)?{_SHORT_LANGUAGE}[-_.](?P<stem>{_SPLIT})\.txt",
    # train.en and train.en.txt
    r"(?P<folder>)(?P<stem>.+?)\.(?P<language>[a-z]{2,3}([-_][a-z]{2,4})?|source|target)(\.txt)?",
)
_OTHER_SUFFIXES = """
    txt raw md csv tsv xml sgm yml cfg ini log py sh gz bz2 xz zst zip tar tgz npy npz pkl pth bin
    idx ids bpe tok spm vec pdf jpg png gif bmp tif wav
"""

#: The files of one split, by their language.
Files = dict[str, str]


def _parts(name: str) -> re.Match[str] | None:
    matches = (re.fullmatch(rf"{form}(\.gz)?", name, re.IGNORECASE) for form in _FORMS)
    return next(filter(None, matches), None)


def by_stem(names: Iterable[str]) -> dict[str, Files]:
    """A stem is what is left of a name without its language and its suffixes."""
    grouped: dict[str, Files] = defaultdict(dict)
    # A file is preferred to the packed one that it came from.
    for name in sorted(names, key=len):
        parts = _parts(name)
        if parts and parts["language"].lower() not in _OTHER_SUFFIXES.split():
            stem = (parts["folder"] or "") + parts["stem"]
            grouped[stem].setdefault(parts["language"].lower(), name)
    return grouped


def in_language(name: str, language: str) -> str:
    """The name that this file's translation would have."""
    parts = _parts(name)
    assert parts is not None
    return name[: parts.start("language")] + language + name[parts.end("language") :]


def split_word(stem: str) -> str | None:
    """The word such as train or val in a file's name, or else in its nearest folder's."""
    for part in reversed(stem.lower().split("/")):
        for word in re.split("[^a-z]", part):
            if word in _SPLIT_WORDS:
                return word
    return None


def is_usual_source(language: str) -> bool:
    return re.fullmatch(r"src|source|eng?([-_].*)?", language) is not None


def has_training_pair(names: Iterable[str], request: Request) -> bool:
    """Files such as train.pos.txt and train.neg.txt have the same form, but are no translations."""
    return any(
        len(files) > 1
        and split_word(stem) in TRAIN_NAMES
        and (request.names_columns or any(map(is_usual_source, files)))
        for stem, files in by_stem(names).items()
    )
