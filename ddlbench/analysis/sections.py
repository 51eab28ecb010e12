"""The sections of the report. Each is a list of things to show, and is empty if it has none.

Charts and predictions are imported only where they are used. Altair takes seconds to import, and
the summary that `ddlbench run` prints needs neither.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddlbench.analysis import (
    answer_file,
    answer_text,
    collectives,
    equipment,
    findings,
    inference,
    methods,
    nodes,
    outcomes,
    results,
    search,
    stages,
)
from ddlbench.analysis.answer import Answer, answers
from ddlbench.analysis.public import public_runs, study_text
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.tables import Table, Text
from ddlbench.analysis.verification import verdicts_of, verification_table
from ddlbench.core import documents

if TYPE_CHECKING:
    from ddlbench.analysis.figures import Figure
    from ddlbench.analysis.released import WorkloadView

#: Texts, tables and figures, in the order in which they are shown.
Section = list[Any]
_NO_RESULT = "No run has finished with a result, so there is nothing to compare."

_LOSSY_LEARNING = "Lossy compression is a further difference, because it changes every gradient."
_LOSSY_VERIFICATION = (
    "A run with lossy compression does not have the serial loop's weights. It is compared with "
    "that loop while compression is off, which gives the steps, the error and the limit of a pass. "
    "Its compressed gradients are then checked against their own rule; see the reason."
)


class Analysis:
    """The results of one or more study folders. `public` leaves out accounts, hosts and paths."""

    def __init__(self, *studies: str | Path, public: bool = False, read_only: bool = False) -> None:
        self.public = public
        self.read_only = read_only or public
        #: The name of each study folder.
        self.studies = results.study_names(*studies)
        self.stored_runs = results.stored_runs(*studies)
        if public:
            names = {name: f"study-{n}" for n, name in enumerate(self.studies.values(), 1)}
            self.studies = {study: names[name] for study, name in self.studies.items()}
            self.stored_runs = public_runs(self.stored_runs, names)

    @cached_property
    def tables(self) -> ResultTables:
        """`tables.runs` and `tables.estimates` are the DataFrames that everything is made from."""
        return ResultTables.of(self.stored_runs)

    @cached_property
    def answers(self) -> list[Answer]:
        return answers(self.tables)

    def answer(self) -> Section:
        """The answer in words, and below it the ranking as a chart."""
        from ddlbench.analysis.charts import ranking

        return self.answer_in_words() + ranking.figures(self.answers)

    def answer_in_words(self) -> Section:
        parts: Section = answer_text.section(self.answers)
        parts += inference.side_by_side(self.tables)
        for workload in self.tables.collectives:
            parts += [_heading(workload), *map(Text, collectives.sentences(workload))]
        return parts or [Text(_NO_RESULT)]

    def findings(self, with_answer: bool = True) -> Section:
        """Without the answer, this is what a report still has to say after `answer`."""
        parts = [Text(f"{outcomes.tally(self.stored_runs)}.")]
        if with_answer and not self.tables.configurations:
            parts.append(Text(_NO_RESULT))
        for study, rates in nodes.rates_by_study(self.tables.runs).items():
            prefix = f"{study}: " if len(self.studies) > 1 else ""
            parts.append(Text(prefix + nodes.finding(rates)))
        parts += map(Text, equipment.tcp_sentences(self.stored_runs))
        is_spelt_out = with_answer or len(self.answers) > answer_text.MOST_IN_WORDS
        for answer in self.answers:
            sentences = answer_text.sentences(answer) if is_spelt_out else []
            if answer.workload:
                found = findings.sentences(answer.workload, answer.contenders)
                # The answer may already have said the same of the configurations that it ranks.
                sentences += [sentence for sentence in found if sentence not in sentences]
            if sentences:
                parts += [Text(answer.title, "h3"), *map(Text, sentences)]
        for workload in self.tables.collectives if with_answer else []:
            parts += [_heading(workload), *map(Text, collectives.sentences(workload))]
        return parts

    def search(self) -> Section:
        """What `ddlbench tune` tried, and what it did not."""
        return [part for study in self.studies for part in search.section(study, self.public)]

    def figures(self) -> Section:
        """A table of each workload's numbers."""
        parts: Section = []
        for workload in self.tables.workloads:
            parts += [_heading(workload), findings.table(workload)]
            parts += findings.baseline_note(workload)
            parts += equipment.gpu_figures(workload)
        for workload in self.tables.collectives:
            parts += [_heading(workload), collectives.table(workload)]
        return parts

    def scaling(self) -> Section:
        from ddlbench.analysis.charts import scaling

        return [*scaling.figures(self.tables), *findings.throughput_notes(self.tables.workloads)]

    def learning(self) -> Section:
        from ddlbench.analysis.charts import curves, target

        charts = curves.figures(self.tables) + target.figures(self.tables)
        return [*self._if_lossy(_LOSSY_LEARNING), *charts] if charts else []

    def batches(self) -> Section:
        from ddlbench.analysis.charts import latency, sweeps

        return sweeps.figures(self.tables) + latency.figures(self.tables)

    def memory(self) -> Section:
        from ddlbench.analysis.charts import memory

        return memory.figures(self.tables)

    def steps(self) -> Section:
        from ddlbench.analysis.charts import breakdown, step_times

        return breakdown.figures(self.tables) + step_times.figures(self.tables)

    def pipelines(self) -> Section:
        from ddlbench.analysis.charts import timelines

        return [*timelines.figures(self.tables), *_unless_empty(stages.table(self.tables))]

    def cost(self) -> Section:
        from ddlbench.analysis.charts import cost

        return cost.figures(self.tables)

    def predictions(self) -> Section:
        from ddlbench.analysis.charts import predictions

        return predictions.section(self.tables.workloads)

    def advice(
        self, workers: object = None, bandwidth: object = None, scaling: object = None
    ) -> Section:
        """For the study's own sizes and links, or for others: `advice([64, 256], "25Gbit")`."""
        from ddlbench.analysis import advice

        return advice.sections(self.stored_runs, workers, bandwidth, scaling, self.public)

    def collectives(self) -> Section:
        from ddlbench.analysis.charts import messages

        return messages.figures(self.tables)

    def nodes(self) -> Section:
        rates = nodes.rates_by_study(self.tables.runs)
        return _unless_empty(nodes.table(rates, name_studies=len(self.studies) > 1))

    def grid(self) -> Section:
        from ddlbench.analysis.charts import grid

        return grid.figures(self.tables)

    def problems(self) -> Section:
        return _unless_empty(outcomes.problems(self.stored_runs))

    def verification(self) -> Section:
        table = _unless_empty(verification_table(verdicts_of(self.stored_runs)))
        return [*self._if_lossy(_LOSSY_VERIFICATION), *table] if table else []

    def _if_lossy(self, note: str) -> list[Text]:
        is_lossy = any(run.is_lossy and run.is_finished for run in self.stored_runs)
        return [Text(note)] if is_lossy else []

    def methods(self) -> Section:
        from ddlbench.study.stored import planned_text  # This imports PyYAML.

        study_files = {}
        for study, name in self.studies.items():
            if text := planned_text(study):
                study_files[name] = study_text(text) if self.public else text
        return methods.section(self.tables, study_files)

    def save(self) -> None:
        """Writes results.csv and answer.json, if this is the analysis of one writable study."""
        if len(self.studies) != 1 or self.read_only:
            return
        (study,) = self.studies
        text = results.to_csv(results.rows_of(self.stored_runs))
        documents.save_if_possible(documents.results(study), text)
        answer_file.save(self.answers, study)

    @property
    def workloads(self) -> list["WorkloadView"]:
        """Only for copies of the released reference notebook. Use `tables` instead."""
        from ddlbench.analysis.released import WorkloadView

        return [WorkloadView(workload) for workload in self.tables.workloads]


def live_figures(runs: Sequence[StoredRun]) -> list["Figure"]:
    """The two charts to watch while a study runs: the learning curves, and the throughput."""
    from ddlbench.analysis.charts import curves, scaling

    tables = ResultTables.of(runs)
    return curves.figures(tables)[:1] + scaling.throughput(tables)


def _heading(workload: ResultTables) -> Text:
    return Text(workload.label.title, "h3")


def _unless_empty(table: Table) -> Section:
    return [table] if table.rows else []
