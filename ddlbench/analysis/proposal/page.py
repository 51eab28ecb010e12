"""A proposal's sections, and its CSV file. Every predicted figure in them is marked as one."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddlbench.analysis import equipment, scripts, windows
from ddlbench.analysis.labels import counted, joined, listed
from ddlbench.analysis.proposal import description
from ddlbench.analysis.proposal.checklist import flaws_of_the_input, requirements
from ddlbench.analysis.proposal.description import devices
from ddlbench.analysis.proposal.request import Request
from ddlbench.analysis.proposal.sizes import Billing, Scaling, Size, largest_efficient, scalings
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.sections import Analysis
from ddlbench.analysis.tables import (
    Cell,
    Number,
    Table,
    Text,
    csv_text,
    figure,
    percentage,
    predicted,
    with_interval,
)
from ddlbench.core import documents
from ddlbench.core.records import without_nan
from ddlbench.core.script import is_script
from ddlbench.core.spelling import as_duration

Section = list[Any]


class Proposal:
    """Raises `InputError` if the study in `folder` has nothing to make one from."""

    def __init__(
        self, folder: Path, asked: Request, billing_of: Callable[[StoredRun], Billing]
    ) -> None:
        self.folder = folder
        self.asked = asked
        analysis = Analysis(folder)
        self.scalings, self._left_out = scalings(
            analysis.answers, analysis.stored_runs, asked, billing_of
        )

    def summary(self) -> Section:
        parts: Section = []
        for scaling in self.scalings:
            parts += [Text(scaling.answer.title, "h3"), *map(Text, self._sentences(scaling))]
        return parts + [Text(f"Left out: {sentence}.") for sentence in self._left_out]

    def measured(self) -> Section:
        parts: Section = []
        for scaling in self.scalings:
            rows = [self._speed_cells(scaling, size) for size in scaling.measured]
            parts += [*self._heading(scaling), Table(rows, f"scaling {scaling.answer.title}")]
            parts += map(Text, _notes_on_measurements(scaling))
        return parts

    def charts(self) -> Section:
        from ddlbench.analysis.charts import proposal  # This imports Altair.

        return proposal.figures(self.scalings, self.asked.threshold)

    def costs(self) -> Section:
        parts: Section = []
        for scaling in self.scalings:
            rows = [_size_cells(scaling, it) | _cost_cells(scaling, it) for it in scaling.sound]
            parts += [*self._heading(scaling), Table(rows, f"cost {scaling.answer.title}")]
            parts += map(Text, self._notes_on_costs(scaling))
        return parts

    def predicted(self) -> Section:
        parts: Section = []
        for scaling in (it for it in self.scalings if it.predicted):
            rows = []
            for size in scaling.predicted:
                assert size.speed_up and size.efficiency
                low, high = (percentage(it) for it in size.efficiency[1:])
                figures = {
                    "step ms": figure(1000 * size.step_seconds.value),
                    "speed-up": figure(size.speed_up.value),
                    "efficiency": percentage(size.efficiency.value),
                    **_cost_cells(scaling, size),
                }
                marked = {
                    name: predicted(it) if isinstance(it, Number) else it
                    for name, it in figures.items()
                }
                likely = {"likely efficiency": f"{low} to {high}"}
                rows.append(_size_cells(scaling, size) | marked | likely)
            parts += [*self._heading(scaling), Table(rows, f"predicted {scaling.answer.title}")]
        if parts and (rate := self.asked.bandwidth):
            parts.append(Text(f"These assume {8 * rate / 1e9:g} Gbit/s between the nodes."))
        return parts

    def parallelisation(self) -> Section:
        parts: Section = []
        for scaling in self.scalings:
            sentences = description.sentences(self._proposed(scaling))
            parts += [*self._heading(scaling), *map(Text, sentences)]
        return parts

    def job_script(self) -> Section:
        parts: Section = []
        for scaling in self.scalings:
            size = self._proposed(scaling)
            parts += self._heading(scaling)
            if script := description.job_script(size.run):
                parts.append(Text(f"This script ran {size.name} on {devices(size)}."))
                parts.append(Text(script, "pre"))
            else:
                parts.append(Text("The study folder no longer has the script of this job."))
        return parts

    def checklist(self) -> Section:
        parts: Section = []
        for scaling in self.scalings:
            rows = [
                {"requirement": name, "met": "yes" if is_met else "NO", "evidence": evidence}
                for name, is_met, evidence in requirements(scaling, self._proposed(scaling))
            ]
            parts += [*self._heading(scaling), Table(rows, f"checklist {scaling.answer.title}")]
        return parts

    def to_csv(self) -> str:
        """The measured sizes of all the workloads come before any predicted one."""
        sizes = [(it, size) for it in self.scalings for size in it.measured]
        sizes += [(it, size) for it in self.scalings for size in it.predicted]
        rows = [self._csv_row(scaling, size) for scaling, size in sizes]
        return csv_text([rows[0], *(row.values() for row in rows)])

    def save(self) -> Path | None:
        return documents.save_if_possible(documents.proposal(self.folder), self.to_csv())

    def _heading(self, scaling: Scaling) -> list[Text]:
        return [Text(scaling.answer.title, "h3")] if len(self.scalings) > 1 else []

    def _proposed(self, scaling: Scaling) -> Size:
        return largest_efficient(scaling.sound, self.asked.threshold) or scaling.sound[0]

    def _sentences(self, scaling: Scaling) -> list[str]:
        size, smallest = self._proposed(scaling), scaling.sound[0]
        threshold = self.asked.threshold
        wanted = f"{100 * threshold:g}% efficiency"
        assert size.efficiency and size.hours
        if len(scaling.sound) == 1:
            claim = (
                f"Only one size was measured, {devices(size)}, so this shows nothing about "
                "scaling. Run the study with several workers."
            )
        elif size is smallest:
            claim = (
                f"The largest measured size that keeps {wanted} is the smallest, {devices(size)}. "
                "Every larger one falls below that."
            )
        else:
            claim = (
                f"The largest measured size that keeps {wanted} is {devices(size)}, at "
                f"{with_interval(size.efficiency, percent=True)} against {devices(smallest)}."
            )
        cost = (
            f"At that size, {size.name} takes {figure(size.hours)} hours for "
            f"{self.asked.length}, which is {_cost_in_words(scaling, size)}."
        )
        sentences = [f"{claim} {cost}", _doubts(scaling, size, threshold), scaling.remark]
        if any(it.run.is_lossy for it in scaling.sound):
            sentences.append(
                "Lossy compression changes the updates, so it may need more steps to learn as well."
            )
        sentences += flaws_of_the_input(scaling)
        further = largest_efficient(scaling.predicted, threshold)
        if further and further.config.workers > size.config.workers:
            sentences.append(
                f"It is predicted, but not measured, to keep {wanted} on {devices(further)} too."
            )
        return [sentence for sentence in sentences if sentence]

    def _speed_cells(self, scaling: Scaling, size: Size) -> dict[str, Cell]:
        assert size.row
        utilisation, timed = scaling.utilisation(size), scaling.timed_seconds(size)
        is_constant = len({it.run.global_batch for it in scaling.measured}) == 1
        return _size_cells(scaling, size) | {
            "global batch": None if is_constant else size.run.global_batch,
            "runs": size.row.finished,
            "wall time (s)": figure(timed) if timed else None,
            "step ms": with_interval(size.step_seconds.times(1000)),
            "speed-up": with_interval(size.speed_up),
            "efficiency": with_interval(size.efficiency, percent=True),
            "GPU utilisation": None if utilisation is None else percentage(utilisation),
            "not counted": size.caveat,
        }

    def _notes_on_costs(self, scaling: Scaling) -> list[str]:
        size, billing = self._proposed(scaling), scaling.billing
        basis = f"This is for {self.asked.length}"
        if self.asked.epochs:
            basis += f" of {size.run.samples_per_epoch:,} samples"
            if size.config.synthetic:
                basis += f", which is the size that ddlbench gives {size.run.dataset}"
        assert size.steps
        notes = [f"{basis}. On {devices(size)}, that is {size.steps:,.0f} steps."]
        sizes = [*scaling.sound, *scaling.predicted]
        if any(it.charged_devices != it.config.workers for it in sizes):
            notes.append("The site gives out whole nodes, so their idle devices are charged too.")
        if self.asked.steps and len({it.samples_per_step for it in sizes}) > 1:
            notes.append("The sizes have different batches, so as many steps are not equal work.")
        if not (_costs(scaling, size) or billing.note):
            notes.append("For a cost, give the site file a `price` or `billing_units`.")
        longest = billing.longest_job
        if longest and size.hours and 3600 * size.hours > longest:
            notes.append(
                f"No job on this site may run for over {as_duration(longest)}, so the training "
                "has to save checkpoints, and continue in further jobs."
            )
        return [*notes, billing.note] if billing.note else notes

    def _csv_row(self, scaling: Scaling, size: Size) -> dict[str, Cell]:
        prices, hours = scaling.billing.prices, size.device_hours
        price, billing_units = prices.get("price"), prices.get("billing_units")
        efficiency = size.efficiency
        row: dict[str, Cell] = {
            "nodes": size.config.nodes,
            "workers": size.config.workers,
            "step_seconds": size.step_seconds.value,
            "speed_up": size.speed_up and size.speed_up.value,
            "efficiency": efficiency and efficiency.value,
            "device_hours": hours,
            "source": "measured" if size.row else "predicted",
            "hours": size.hours,
            "charged_devices": size.charged_devices,
            "billing_units": hours * billing_units if hours and billing_units else None,
            "cost": hours * price if hours and price else None,
            "currency": prices.get("currency") if price else None,
            "efficiency_low": efficiency and efficiency.low,
            "efficiency_high": efficiency and efficiency.high,
            "gpu_utilisation": scaling.utilisation(size),
            "samples_per_step": size.samples_per_step,
            "workload": scaling.answer.title,
            "configuration": size.name,
            "config_id": size.config.id if size.row else None,
            "note": size.caveat or size.run.outcome.get("samples_note"),
        }
        return dict(without_nan(row))


def _size_cells(scaling: Scaling, size: Size) -> dict[str, Cell]:
    is_one_series = len({it.name for it in (*scaling.measured, *scaling.predicted)}) == 1
    return {
        "nodes": size.config.nodes,
        "devices": size.config.workers,
        "configuration": None if is_one_series and not size.run.is_lossy else size.name,
    }


def _cost_cells(scaling: Scaling, size: Size) -> dict[str, Cell]:
    assert size.hours and size.device_hours
    cells: dict[str, Cell] = {
        "devices charged": size.charged_devices,
        "hours": figure(size.hours),
        "device-hours": figure(size.device_hours),
    }
    return cells | {unit: figure(it) for unit, it in _costs(scaling, size).items()}


def _costs(scaling: Scaling, size: Size) -> dict[str, float]:
    prices = scaling.billing.prices
    per_device_hour = {
        "billing units": prices.get("billing_units"),
        prices.get("currency") or "in money": prices.get("price"),
    }
    hours = size.device_hours or 0
    return {unit: hours * price for unit, price in per_device_hour.items() if price}


def _cost_in_words(scaling: Scaling, size: Size) -> str:
    assert size.device_hours
    costs = [f"{figure(it)} {unit}" for unit, it in _costs(scaling, size).items()]
    return joined(f"{figure(size.device_hours)} device-hours", *costs, separator=", or ")


def _doubts(scaling: Scaling, proposed: Size, threshold: float) -> str | None:
    """Whether more repeats could change which size is named."""
    rivals = [it for it in scaling.sound[1:] if it.config.workers >= proposed.config.workers]
    bounds = [(it.config.workers, it.efficiency) for it in rivals if it.efficiency]
    if any(math.isnan(efficiency.low) for _, efficiency in bounds):
        return "One repeat gives no interval, so this may be noise. Use three or more."
    if near := [f"{workers:,}" for workers, it in bounds if it.low < threshold <= it.high]:
        return (
            f"On {listed(near)} devices, the 95% interval of the efficiency includes "
            f"{100 * threshold:g}%. More repeats would settle that."
        )
    return None


def _notes_on_measurements(scaling: Scaling) -> list[str]:
    rows = [size.row for size in scaling.sound if size.row]
    runs = [run for row in rows for run in scaling.workload.repeats(row)]
    config = scaling.sound[0].config
    notes = [
        f"The wall time is that of {config.steps:,} steps."
        if config.steps
        else "The wall time is that of the run's training steps after the warm-up."
    ]
    if len({size.run.global_batch for size in scaling.sound}) > 1:
        notes.append(
            "The global batch grows with the size, so the speed-up is that of the samples per "
            "second. A larger batch may need more epochs to learn as well."
        )
    if any(scaling.utilisation(size) is not None for size in scaling.measured):
        notes.append(equipment.UTILISATION_NOTE)
    notes += scripts.sentences(scaling.workload) if is_script(config) else []
    notes += windows.sentences(scaling.workload.repeats_by_name(rows))
    notes += equipment.tcp_sentences(runs)
    return notes + [
        f"There is no row for {counted(workers, 'device')}: {reason}."
        for workers, reason in scaling.missing.items()
    ]
