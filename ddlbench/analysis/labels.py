"""Names for workloads and variants, made from the settings that tell them apart.

A name mentions only what differs among the things that are shown together. If one `ddp` run
recomputes its activations and another does not, they are "ddp (checkpoint always)" and
"ddp (checkpoint never)". Otherwise both are just "ddp". Lossy compression is always named.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ddlbench.core import compression, lossy, script
from ddlbench.core.config import FIELDS, Config, Value, role_of
from ddlbench.core.options import COLLECTIVES, COMPRESSION, INFERENCE, STEPS, Role

#: A setting in a form that can be hashed and shown. A list has become "3 7".
Setting = str | int | float | bool | None
#: Most settings are shown as their names with spaces. These are spelt differently.
_SETTING_WORDS = {"microbatches": "micro-batches", "compression": "lossy compression"}


def setting_names(configs: Iterable[Config], *roles: Role) -> list[str]:
    """The settings that have these roles, role by role. Plug-ins' own options are included."""
    extra = sorted({name for config in configs for name in config.extra})
    return [name for role in roles for name in (*FIELDS, *extra) if role_of(name) is role]


def setting_of(config: Config, name: str) -> Setting:
    """The value of a field of the configuration, or of a plug-in's own option."""
    if script.ignores(config, name):
        return None
    return as_setting(getattr(config, name) if name in FIELDS else config.extra.get(name))


def as_setting(value: Value) -> Setting:
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else value


def settings_of(config: Config, names: Iterable[str]) -> dict[str, Setting]:
    return {name: setting_of(config, name) for name in names}


def differing(configs: Sequence[Config], *roles: Role) -> list[str]:
    """The settings with these roles that do not have one value in all the configurations.

    On a GPU, the default `steps` follows from the others. It is left out where they say enough.
    """

    def combinations(names: Sequence[str]) -> int:
        return len({tuple(setting_of(config, name) for name in names) for config in configs})

    names = [name for name in setting_names(configs, *roles) if combinations([name]) > 1]
    others = [name for name in names if name != STEPS.name]
    names = others if combinations(others) == combinations(names) else names
    is_lossy = COMPRESSION.role in roles and any(map(compression.is_lossy, configs))
    return list(dict.fromkeys([*names, COMPRESSION.name])) if is_lossy else names


def always_named(config: Config) -> dict[str, Setting]:
    """The settings that have to stand beside its figures, whatever it is shown with."""
    return settings_of(config, [COMPRESSION.name] if compression.is_lossy(config) else [])


def marked(config: Config) -> str:
    """Its implementation, for a line that has no heading, as in "ddp (lossy compression fp16)"."""
    return bracketed(config.implementation, lossy.mark(config))


def in_words(settings: Mapping[str, Setting], without: Iterable[str] = ()) -> str:
    """As in "batch size 64, precision bf16". Settings that are None are left out."""
    hidden = set(without)
    return ", ".join(
        f"{_SETTING_WORDS.get(name, name.replace('_', ' '))} {value}"
        for name, value in settings.items()
        if value is not None and name not in hidden
    )


def describe(config: Config, names: Iterable[str]) -> str:
    """These settings of a configuration in words. The names usually come from `differing`."""
    return in_words(settings_of(config, names))


def joined(*parts: str | None, separator: str = ", ") -> str:
    """The parts that are not blank."""
    return separator.join(part for part in parts if part)


def bracketed(name: str, *notes: str | None) -> str:
    """As in "ddp (backend gloo, unfinished)". Without any note, it is only the name."""
    return f"{name} ({joined(*notes)})" if any(notes) else name


def counted(count: int, noun: str) -> str:
    """As in "1 worker" and "2 workers"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str], last: str = "and") -> str:
    """As in "a, b and c". More than five names are cut short."""
    if len(names) > 5:
        names = [*names[:4], f"{len(names) - 4} others"]
    return joined(", ".join(names[:-1]), names[-1], separator=f" {last} ")


@dataclass(frozen=True, kw_only=True)
class Label:
    """What one report calls a configuration and its workload. runs_table.py makes these."""

    model: str
    dataset: str
    phase: str
    implementation: str
    workers: int
    #: The settings that tell its workload from the others of this model and dataset.
    workload_settings: Mapping[str, Setting] = field(default_factory=dict)
    #: The settings that tell it from the other variants of this implementation.
    variant_settings: Mapping[str, Setting] = field(default_factory=dict)
    #: The id of its environment, if that is needed to tell it from another.
    environment: str | None = None
    #: What else a reader must know about its series, such as "unfinished".
    remarks: tuple[str, ...] = ()
    #: Its study, site or platform, if the report has several.
    origin: str = ""

    def heading(self, without: Iterable[str] = (), with_origin: bool = False) -> str:
        """Its workload, as in "lenet on mnist (batch size 64)"."""
        subject = f"{self.model} on {self.dataset}"
        if self.phase == INFERENCE:
            subject = f"{subject}, inference"
        elif self.phase == COLLECTIVES:
            subject = COLLECTIVES
        origin = self.origin if with_origin else None
        mark = "not of equal work" if self.implementation == script.NAME else None
        return bracketed(subject, mark, in_words(self.workload_settings, without), origin)

    def series(self, without: Iterable[str] = (), with_origin: bool = False) -> str:
        """What it shares with its other sizes, as in "deepspeed (zero stage 3)"."""
        return bracketed(
            self.implementation,
            in_words(self.variant_settings, without),
            f"environment id {self.environment}" if self.environment else None,
            *self.remarks,
            self.origin if with_origin else None,
        )

    @property
    def title(self) -> str:
        """No other workload in the report has this title."""
        return self.heading(with_origin=True)

    @property
    def name(self) -> str:
        """As in "ddp on 2 workers". No other configuration of its workload has this name."""
        return f"{self.series()} on {counted(self.workers, 'worker')}"

    @property
    def name_with_origin(self) -> str:
        return joined(self.name, self.origin)
