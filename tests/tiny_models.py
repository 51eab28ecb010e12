"""Tiny Hugging Face models as they are saved, with tokenizers and data. Nothing is downloaded."""

import csv
import random

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY = 320
PAD, END, START = 0, 1, 2
_WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "bird",
    "sees",
    "hears",
    "likes",
    "small",
    "old",
    "red",
    "naïve",
    "café",
    "猫",
    "runs",
    "sleeps",
    "and",
    "but",
]
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": START}
_LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
_DECODER = {**_TEXT, **_LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2}

#: By name: the class that is saved, and its configuration.
MODELS = {
    "llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "gemma2": ("Gemma2ForCausalLM", {**_DECODER, "head_dim": 4}),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "head_dim": 4}),
    "gpt2": (
        "GPT2LMHeadModel",
        {**_TEXT, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64},
    ),
    "bert": ("BertForMaskedLM", {**_TEXT, **_LAYERS, "num_attention_heads": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        {**_TEXT, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2},
    ),
    "vit": (
        "ViTForImageClassification",
        {**_LAYERS, "num_attention_heads": 2, "image_size": 12, "patch_size": 4, "num_labels": 7},
    ),
}


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(_WORDS, k=draw.randint(1, 9))) + "." for _ in range(count)]


def tokenizer(opens=False, closes=False):
    """Byte-level BPE, as GPT-2's is. It may put a special token before and after each text."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "</s>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(sentences(200), trainer)
    single = f"{'<s> ' if opens else ''}$A{' </s>' if closes else ''}"
    bpe.post_processor = processors.TemplateProcessing(
        single=single, pair=f"{single} $B:1 </s>:1", special_tokens=[("</s>", END), ("<s>", START)]
    )
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if opens and closes else [])]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, pad_token="<pad>", eos_token="</s>", model_input_names=names
    )


def save(folder, name, weights=True, dtype=torch.float32, **settings):
    """The folder of one of `MODELS`, or with `weights=False` only its config.json."""
    class_name, usual = MODELS[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**usual | settings)
    if name == "t5":
        config.decoder_start_token_id = PAD
    if not weights:
        config.save_pretrained(folder)
        return str(folder)
    torch.manual_seed(1)
    model_class(config).to(dtype).save_pretrained(folder)
    if name != "vit":
        own = tokenizer(opens=name in ("llama", "bert"), closes=name in ("bert", "t5"))
        own.save_pretrained(folder)
    return str(folder)


def write_table(path, **columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return str(path)


def write_all(folder):
    """Every model and its data. Returns the keys of a study for each."""
    (folder / "corpus.txt").write_text("\n".join(sentences(150)), encoding="utf-8")
    texts = sentences(70, seed=1)
    reversed_texts = [" ".join(text.split()[::-2]) for text in texts]
    pixels = np.random.default_rng(0).integers(256, size=(70, 8, 8), dtype="u1")
    np.savez(folder / "images.npz", x=pixels, y=np.arange(70) % 3)
    plain_text = {"datasets": str(folder / "corpus.txt"), "sequence_length": 8}
    labels = [("cat" in text) + ("dog" in text) for text in texts]
    data = {
        "llama": plain_text,
        "gemma2": plain_text,
        "qwen3": plain_text,
        "gpt2": plain_text,
        "bert": {"datasets": write_table(folder / "reviews.csv", text=texts, label=labels)},
        "t5": {"datasets": write_table(folder / "pairs.csv", en=texts, de=reversed_texts)},
        "vit": {"datasets": str(folder / "images.npz")},
    }
    return {name: {"models": save(folder / name, name), **keys} for name, keys in data.items()}
