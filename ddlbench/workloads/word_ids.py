"""Keeping ddlbench's own word ids from a pretrained model that a user's factory loads.

They would mean nothing to it, but it would still report a believable perplexity.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ddlbench.core.errors import InputError
from ddlbench.workloads.catalog import HUB_PREFIX


@contextmanager
def refusing_pretrained(factory_name: str) -> Iterator[None]:
    """This notices the call itself, because the model may turn out too large to be built here."""

    def look_at_callers(*registered: Any) -> None:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            is_transformers = frame.f_globals.get("__name__") == "transformers.modeling_utils"
            if is_transformers and frame.f_code.co_name == "from_pretrained":
                raise _refusal(factory_name, frame.f_locals["pretrained_model_name_or_path"])

    with register_module_module_registration_hook(look_at_callers):
        yield


def check(module: nn.Module, factory_name: str) -> None:
    """For a model that was loaded as the user's file was imported."""
    part: Any
    for part in module.modules():
        # transformers notes how it has read the weights, which it does only in `from_pretrained`.
        if hasattr(part, "_weight_conversions"):
            raise _refusal(factory_name, part.name_or_path)


def _refusal(factory_name: str, loaded: object) -> InputError:
    own = str(loaded) if Path(str(loaded)).is_dir() else f"{HUB_PREFIX}{loaded}"
    return InputError(
        f"{factory_name} loads the pretrained {loaded}, to which ddlbench's own word ids mean "
        f"nothing; set tokenizer: {own}, or else tokenizer: words"
    )
