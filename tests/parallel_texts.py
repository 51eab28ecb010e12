"""Small parallel corpora, and plain ways to translate and score them."""

import gzip
import random
import subprocess
import sys

import torch

WORDS = {
    "one": "eins",
    "two": "zwei",
    "three": "drei",
    "four": "vier",
    "five": "fünf",
    "big": "groß",
    "dog": "Hund",
    "cat": "Katze",
}


def pairs(count, seed=0):
    """English sentences of 2 to 9 words, and their translations word by word."""
    draw = random.Random(seed)
    sources = [draw.choices(list(WORDS), k=draw.randint(2, 9)) for _ in range(count)]
    return [(" ".join(it) + ".", " ".join(map(WORDS.get, it)) + ".") for it in sources]


def write(folder, stem, rows, languages=("en", "de"), suffix="", newline="\n", encoding="utf-8"):
    for language, lines in zip(languages, zip(*rows, strict=True), strict=True):
        content = "".join(line + newline for line in lines).encode(encoding)
        path = folder / f"{stem}.{language}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content) if suffix.endswith(".gz") else content)
    return folder


def corpus(folder, train=60, held_out=9, **options):
    write(folder, "train", pairs(train), **options)
    return write(folder, "val", pairs(held_out, seed=1), **options)


def sacrebleu(references, translations):
    """The signature and the score that sacrebleu's own command prints."""
    command = ["sacrebleu", references, "-i", translations, "-f", "text", "-w", "8"]
    line = subprocess.check_output([sys.executable, "-m", *command], text=True)
    signature, figures = line.removeprefix("BLEU|").split(" = ", 1)
    return signature, float(figures.split()[0])


@torch.no_grad()
def greedy(model, source, end, most_tokens):
    """One sentence, with no padding and no cache. Each token takes a pass as in training."""
    ids = torch.tensor([source])
    translation = []
    while len(translation) < most_tokens:
        labels = torch.tensor([[*translation, end]])
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels)
        token = int(getattr(output, "logits", output)[0, -1].argmax())
        if token == end:
            break
        translation.append(token)
    return translation
