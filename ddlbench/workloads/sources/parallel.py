"""Parallel text files, such as train.en and train.de, whose lines translate each other."""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources import parallel_names, sentence_pairs, text
from ddlbench.workloads.sources.contents import TRAIN_NAMES, Contents, Request
from ddlbench.workloads.sources.parallel_names import HELD_OUT_WORDS, TEST_WORDS, Files, split_word
from ddlbench.workloads.sources.sentence_pairs import Pair
from ddlbench.workloads.sources.tree import Folder

#: BLEU's usual tokeniser needs spaces between words.
_WITHOUT_SPACES = ("zh", "ja", "th")


def read_if_asked(tree: Folder, request: Request) -> Contents | None:
    """For a model that only translates, these files are preferred to whatever else is there."""
    return read(tree, request) if request.text.subwords else None


def read(tree: Folder, request: Request) -> Contents | None:
    by_stem = parallel_names.by_stem(tree.names)
    if not (stems := _training_stems(tree, by_stem, request)):
        return None
    asked = {name.lower().removeprefix(".") for name in request.inputs + request.labels}
    stems = [stem for stem in stems if asked <= by_stem[stem].keys()] or stems
    direction = "-".join(request.inputs + request.labels).lower()
    stems = [stem for stem in stems if stem.lower().endswith(f".{direction}")] or stems
    stem = min(stems, key=len)
    # A corpus often comes with processed copies of itself, such as train.tok.en.
    if others := [other for other in stems if not f"{other}.".startswith(f"{stem}.")]:
        examples = ", ".join(min(by_stem[it].values()) for it in [stem, *others[:3]])
        raise InputError(
            f"{tree.path} has several pairs of files that could be the training set ({examples}); "
            "join them, or name a folder that holds only one"
        )

    source, target = _direction(tree, stem, list(by_stem[stem]), request)
    train = by_stem[stem][source], by_stem[stem][target]
    notes = [f"it is translated from {source} ({train[0]}) to {target} ({train[1]})"]
    if not request.names_columns:
        notes[0] += f"; for the other direction, set columns: {{input: {target}, label: {source}}}"
    held_out = None
    if names := _held_out_files(tree, by_stem, stem, source, target):
        held_out = _pairs(tree, *names)
        notes.append(f"{names[0]} is held out, and {names[1]} has the references for BLEU")
    used = {*train, *(names or ())}
    # What looks like a processed copy may be another part of the corpus, and an unknown word may
    # stand for the held-out set. Test sets are usually meant to stay unused.
    if unused := sorted(
        files[source]
        for other, files in by_stem.items()
        if {source, target} <= files.keys()
        and files[source] not in used
        and split_word(other) not in TEST_WORDS
    ):
        more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
        notes.append(f"other pairs of files are not used: {', '.join(unused[:3])}{more}")
    if target[:2] in _WITHOUT_SPACES and not target[2:3].isalpha():
        notes.append(f"BLEU finds words by their spaces, so the {target} text must be segmented")
    training_pairs = partial(_pairs, tree, *train)
    return sentence_pairs.read(str(tree.path), training_pairs, held_out, request.text, notes)


def _training_stems(tree: Folder, by_stem: dict[str, Files], request: Request) -> list[str]:
    """If no pair of files is named train, any that is not named as held out may be."""
    paired = [stem for stem, files in by_stem.items() if len(files) > 1]
    stems = [stem for stem in paired if split_word(stem) in TRAIN_NAMES]
    stems = stems or [stem for stem in paired if split_word(stem) is None]
    named = [stem for stem in by_stem if split_word(stem)]
    is_meant = paired or (request.text.subwords and len(by_stem) == len(tree.names))
    if not stems and named and is_meant:
        examples = ", ".join(name for stem in named[:3] for name in by_stem[stem].values())
        raise InputError(
            f"{tree.path} has {examples}, but no pair of training files such as train.en and "
            "train.de"
        )
    return stems


def _direction(tree: Folder, stem: str, languages: list[str], request: Request) -> tuple[str, str]:
    """The study decides, or else a name such as train.de-en.de, or else English is the source."""
    languages = sorted(languages)
    advice = (
        f"{tree.path} has the languages {', '.join(languages)}; name the source and the target, "
        f"as in columns: {{input: {languages[0]}, label: {languages[1]}}}"
    )
    sources, targets = (
        [name.lower().removeprefix(".") for name in names]
        for names in (request.inputs, request.labels)
    )
    if unknown := [name for name in sources + targets if name not in languages]:
        raise InputError(f'columns: there is no language "{unknown[0]}". {advice}')
    if not request.names_columns:
        named = [
            first
            for first in languages
            for second in languages
            if re.search(rf"(?<![a-z]){first}-{second}(?![a-z])", stem.lower())
        ]
        usual = [it for it in languages if parallel_names.is_usual_source(it)]
        sources = named or usual
    others = [language for language in languages if language not in sources + targets]
    sources = sources or others
    targets = targets or others
    if len(sources) != 1 or len(targets) != 1 or sources == targets:
        raise InputError(advice)
    return sources[0], targets[0]


def _held_out_files(
    tree: Folder, by_stem: dict[str, Files], training_stem: str, source: str, target: str
) -> tuple[str, str] | None:
    ending = re.sub("^.*train(ing)?", "", training_stem.lower())
    for word in (*HELD_OUT_WORDS, *TEST_WORDS):
        stems = [
            it for it in by_stem if split_word(it) == word and {source, target} & {*by_stem[it]}
        ]
        # Of val.en and val.tok.en, the one that was processed like the training files is taken.
        stems.sort(key=lambda it: (not it.lower().endswith(ending), len(it), it))
        for stem in stems:
            if source in by_stem[stem] and target in by_stem[stem]:
                return by_stem[stem][source], by_stem[stem][target]
        # Only a test set is commonly published without its translations.
        if stems and word in HELD_OUT_WORDS:
            files = by_stem[stems[0]]
            present, absent = (source, target) if source in files else (target, source)
            missing = parallel_names.in_language(files[present], absent)
            raise InputError(f"{tree.describe(files[present])} has no {missing} beside it")
    return None


def _pairs(tree: Folder, source_name: str, target_name: str) -> Iterator[Pair]:
    """One file may end in more blank lines than the other."""
    counts = [0, 0]
    is_aligned = True
    for source, target in zip_longest(_lines(tree, source_name), _lines(tree, target_name)):
        counts[0] += source is not None
        counts[1] += target is not None
        if source is None or target is None:
            is_aligned = is_aligned and not (source or target or "").strip()
        if target is not None:
            yield source or "", target
    if not is_aligned:
        raise InputError(
            f"{tree.describe(source_name)} and {target_name} have {counts[0]:,} and {counts[1]:,} "
            "lines; each line of one must translate the same line of the other"
        )


def _lines(tree: Folder, name: str) -> Iterator[str]:
    """Only a line feed ends a line, as for sacrebleu and wc. Sentences do hold other separators."""
    with (
        text.unpacked(tree, name) as stream,
        io.TextIOWrapper(stream, "utf-8-sig", newline="\n") as lines,
    ):
        for number, line in enumerate(lines):
            if number == 0 and not line.endswith("\n") and "\r" in line.strip():
                raise InputError(
                    f"{tree.describe(name)} ends its lines with carriage returns alone; "
                    "save it with line feeds"
                )
            if "\0" in line:
                raise InputError(f"{tree.describe(name)} is not text; save it as UTF-8")
            yield line.rstrip("\r\n")
