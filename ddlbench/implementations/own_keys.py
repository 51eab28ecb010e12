"""The keys by which a configuration departs from its implementation's defaults."""

from collections.abc import Collection

from ddlbench.core.config import Config, Value, usual_backend
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, all_options


def changes(config: Config, given_keys: Collection[str] = ()) -> dict[str, Value]:
    """The keys of its implementation that a study has to set for it, if that sets these already."""
    defaults = {name: option.default for name, option in all_options().items()} | {
        "backend": usual_backend(config.device),
        "tensor_parallel": 1,
        "pipeline_parallel": 1,
        "pipeline_schedule": "1f1b",
    }
    settings = config.settings()
    return {
        key: settings[key]
        for key in IMPLEMENTATIONS[config.implementation].option_names
        if settings.get(key) is not None and (key in given_keys or settings[key] != defaults[key])
    }
