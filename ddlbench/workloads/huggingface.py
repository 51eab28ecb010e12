"""Building a Hugging Face model from files that planning has put on disk.

Its weights are deferred: see deferred.py. Published ones are read from the checkpoint one at a
time, and new ones are drawn one at a time by the model's own rule.
"""

import ctypes
import mmap
from collections import Counter
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ddlbench.core.data import Data, LibraryModel
from ddlbench.core.errors import InputError, Unsupported
from ddlbench.core.options import CAUSAL_LM, SEQ2SEQ
from ddlbench.core.records import digest
from ddlbench.workloads import deferred

# Its progress bars and its report of a new head would fill every rank's log.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def outline(source: LibraryModel, data: Data) -> nn.Module:
    """The model on meta tensors. Only its configuration is read."""
    with torch.device("meta"):
        return _from_config(source, data)


def build(source: LibraryModel, data: Data, seed: int) -> nn.Module:
    """The model in fp32, with deferred weights and real buffers. Seed torch before this."""
    if source.runs_own_code:
        # Such code may set its weights up in its constructor, so it is built whole.
        build_whole = _from_checkpoint if source.has_weight_files else _from_config
        return build_whole(source, data).float()

    initial_value = _Initialiser(outline(source, data), seed)
    if source.has_weight_files:
        model = _from_checkpoint(source, data)
        _defer_reading(model)
        # The other buffers were computed in the checkpoint's type, which may be bf16.
        published = model.state_dict().keys()
    else:
        model = outline(source, data)
        for name, weight in model.named_parameters():
            deferred.defer(weight, partial(initial_value, name))
        published = {}.keys()
    for name, _ in list(model.named_buffers(remove_duplicate=False)):
        if name not in published:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, initial_value(name))
    return model.float()


def new_weights(source: LibraryModel, data: Data) -> list[str]:
    """Those that the checkpoint lacks. Only a classifier's head may have another shape there."""
    model, loading = _load(source, data)
    reshaped = sorted(entry[0] for entry in loading["mismatched_keys"])
    is_classifier = source.objective not in (CAUSAL_LM, SEQ2SEQ)
    for name in reshaped:
        if not is_classifier or name.startswith(f"{model.base_model_prefix}."):
            raise InputError(
                f"the config.json of {source.name} gives {name} another shape than its weights "
                "have; correct it, or set pretrained: false"
            )
    return sorted({*loading["missing_keys"], *reshaped})


def _from_config(source: LibraryModel, data: Data) -> Any:
    config = config_of(source, data)
    return auto_class(source, data, config).from_config(
        config, dtype=torch.float32, trust_remote_code=source.runs_own_code
    )


def _from_checkpoint(source: LibraryModel, data: Data) -> Any:
    model, _ = _load(source, data)
    model.config.dtype = torch.float32
    return model


def _load(source: LibraryModel, data: Data) -> tuple[Any, dict[str, Any]]:
    """In the type that they were saved in, the weights are only mapped into memory, not read."""
    config = config_of(source, data)
    config.dtype = None
    with torch.device("cpu"):
        return auto_class(source, data, config).from_pretrained(
            source.folder,
            config=config,
            dtype="auto",
            local_files_only=True,
            trust_remote_code=source.runs_own_code,
            # Kernels from the hub would be a download in a job, and code that nobody has allowed.
            use_kernels=False,
            # A classifier gets a new head if the data has another number of classes.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )


def config_of(source: LibraryModel, data: Data) -> Any:
    config = transformers.AutoConfig.from_pretrained(
        source.folder, local_files_only=True, trust_remote_code=source.runs_own_code
    )
    # A cache of keys and values serves only generation.
    config.get_text_config().use_cache = False
    if "/" in str(config._attn_implementation):
        config._attn_implementation = None  # It names a kernel on the hub.
    config.architectures = config.architectures or []
    if source.objective not in (CAUSAL_LM, SEQ2SEQ) and data.classes:
        config.num_labels = data.classes
        config.problem_type = None
    if data.has_named_inputs and data.encoding:
        # A decoder classifies a text by its last token that is not padding.
        config.pad_token_id = data.encoding.padding_id
    if source.objective == SEQ2SEQ and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    _check_text(source, data, config.get_text_config())
    return config


def _check_text(source: LibraryModel, data: Data, config: Any) -> None:
    """On meta tensors, an id or a position that is out of range would go unnoticed."""
    if not data.is_text:
        return
    ids = data.vocabulary or data.classes
    if ids > getattr(config, "vocab_size", ids):
        raise Unsupported(
            f"the text has {ids:,} token ids, but {source.name} has only {config.vocab_size:,}; "
            "use the model's own tokenizer"
        )
    length = max(data.shape[0], *data.label_shape) if data.has_target_texts else data.shape[0]
    if source.max_length and length > source.max_length:
        raise Unsupported(
            f"{source.name} takes sequences of up to {source.max_length:,} tokens, not {length:,}"
        )


def auto_class(source: LibraryModel, data: Data, config: Any) -> Any:
    if source.objective == CAUSAL_LM:
        return transformers.AutoModelForCausalLM
    if source.objective == SEQ2SEQ:
        return transformers.AutoModelForSeq2SeqLM
    if hasattr(config.get_text_config(), "vocab_size") and len(data.shape) != 3:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForImageClassification


# Published weights.


def _defer_reading(model: nn.Module) -> None:
    users = Counter(weight.data_ptr() for weight in model.parameters())
    for weight in model.parameters():
        deferred.defer(weight, partial(_read, weight.data, users[weight.data_ptr()] == 1))
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.clone())


def _read(stored: Tensor, is_last_use: bool) -> Tensor:
    """A copy in fp32. The file's pages would otherwise count as this rank's memory from now on."""
    value = stored.to(torch.float32, copy=True)
    is_mapped = not stored.untyped_storage().resizable()
    if is_mapped and is_last_use and stored.is_contiguous():
        first_page = -(-stored.data_ptr() // mmap.PAGESIZE)
        pages = (stored.data_ptr() + stored.nbytes) // mmap.PAGESIZE - first_page
        start, size = first_page * mmap.PAGESIZE, max(pages, 0) * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    else:
        stored.data = torch.empty(0, dtype=stored.dtype)
    return value


# New weights.


class _Initialiser:
    """Draws one weight or buffer as the model's constructor would, from a seed of its own.

    transformers initialises each module, and then lets the modules around it correct that. This
    does the same on a model in which only that one tensor is real.
    """

    def __init__(self, on_meta: nn.Module, seed: int) -> None:
        self.model = on_meta
        self.seed = seed

    def __call__(self, name: str) -> Tensor:
        *path, attribute = name.split(".")
        modules = [self.model.get_submodule(".".join(path[:end])) for end in range(len(path) + 1)]
        owner = modules[-1]
        on_meta = getattr(owner, attribute)
        value = torch.zeros_like(on_meta, device="cpu")
        if value.is_floating_point():
            value.fill_(torch.nan)
        is_weight = isinstance(on_meta, nn.Parameter)
        setattr(owner, attribute, nn.Parameter(value, False) if is_weight else value)
        with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(digest([self.seed, name]), 16))
            for depth in reversed(range(len(modules))):
                _innermost_model(modules[: depth + 1])._init_weights(modules[depth])
        value = getattr(owner, attribute).data
        setattr(owner, attribute, on_meta)
        if value.isnan().any():
            raise Unsupported(f"{type(self.model).__name__} has no rule to initialise {name}")
        return value


def _innermost_model(modules: list[nn.Module]) -> Any:
    return next(it for it in reversed(modules) if isinstance(it, transformers.PreTrainedModel))
