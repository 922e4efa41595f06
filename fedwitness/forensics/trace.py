"""`fedwitness.trace`: gathers a run's model, data and rules, and traces the mistakes on some inputs."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.learning.engine import UnfitModel

from ..auditing.supplied import Supplied
from ..errors import BadSetting, InputError
from ..inference.inputs.reading import Inputs, read_inputs
from ..inference.inputs.task_format import TaskFormat
from ..runs.folder import PathLike
from ..runs.models import global_record
from ..runs.timeline import Timeline
from ..runs.trace_report import Mistake, TraceReport
from ..scenarios.schema import Scenario
from ..settings.groups import PlugIn
from .network import built_in_entry, start_network
from .run_data import is_built_in, run_data, task_format
from .run_scenario import as_it_ran
from .tracing import Trace, require_traceable, trace_mistakes
from .tracing.references import are_images, balanced

MAX_INPUTS = 10_000
_NARROW_REFERENCES = (
    "The accusation assumes that the references cover every client's kind of data. If they come from one site, honest "
    "clients elsewhere stand out on inputs like their own. Check it with references from the site of these inputs."
)


@dataclass(frozen=True)
class TraceOptions:
    """What the user gave beside the inputs. The code that these name may run."""

    reference: Inputs | None = None
    model: Any = None
    scenario: Scenario | None = None
    rules: Sequence[str | PlugIn] = ()
    secret: PathLike | None = None


def trace_run(timeline: Timeline, inputs: Inputs, options: TraceOptions) -> TraceReport:
    """Trace the mistakes that the last closed round's model makes on these inputs."""
    folder, notes = timeline.folder, list[str]()
    require_traceable(timeline)
    if not (folder.nodes / timeline.task.node_id).is_dir():
        raise InputError(f"{folder.path} has none of the server's models. Name a run's folder, or the server's.")
    scenario = options.scenario or as_it_ran(folder)
    model = options.scenario.model if options.scenario and options.model is None else options.model
    model = built_in_entry(timeline, scenario) if model is None else model
    rules = [*options.rules, *(options.scenario.rules if options.scenario else ())]
    supplied = Supplied.read(rules, options.secret or (folder.secret if os.access(folder.secret, os.R_OK) else None))
    if timeline.task.follows and (parent := timeline.task.parent):
        notes.append(
            f"Only the rounds of {timeline.task.task_id} were traced. What the members taught the model in "
            f"{parent.task_id}, or before it, counts as the starting weights."
        )
    task = _task_format(timeline, scenario, options, notes)
    samples, references = read_inputs(inputs, task, notes), _references(task, options, notes)
    if len(samples) > MAX_INPUTS:
        raise InputError(f"trace takes at most {MAX_INPUTS} inputs, not {len(samples)}. About 20 are enough.")
    network = start_network(timeline, model, task, samples, notes)
    is_pooled = options.reference is None and folder.scenario.is_file()  # A simulation's test data is everybody's.
    is_vouched_for = options.reference is not None and are_images(samples.x)
    try:
        found = trace_mistakes(timeline, network, samples, references, supplied, is_pooled or is_vouched_for)
    except UnfitModel as error:
        raise InputError(f"cannot run the model: {error}") from None
    if is_vouched_for and any(c.is_accused and c.sign == "singles-out" for c in found.contributors):
        found = replace(found, notes=(*found.notes, _NARROW_REFERENCES))
    return _report(found, timeline, [task.labels[number] for number in samples.y], task.labels, notes)


def _report(found: Trace, timeline: Timeline, right: list[str], labels: list[str], notes: list[str]) -> TraceReport:
    """`right` has each input's label, and `labels` each class's."""
    pairs = Counter((right[row], labels[number]) for row, number in zip(found.rows, found.predicted, strict=True))
    return TraceReport(
        accused=found.accused,
        contributions=found.contributions,
        scores={one.node_id: one.score for one in found.contributors},
        bound=found.bound,
        rounds=found.by_round,
        by_round={one.node_id: one.by_round for one in found.contributors},
        margins=list(found.margins),
        accounted=found.accounted,
        inputs=len(right),
        wrong_rows=list(found.rows),
        mistakes=[Mistake(*pair, count) for pair, count in pairs.most_common()],
        references=found.references,
        groups={one.node_id: list(one.clients) for one in found.contributors if found.is_by_group},
        model=global_record(timeline).sha256,
        notes=[*notes, *found.notes],
    )


def _task_format(timeline: Timeline, scenario: Scenario | None, options: TraceOptions, notes: list[str]) -> TaskFormat:
    """Load the run's data if that is possible. If not, `notes` say why, unless the user gave references."""
    model, folder = timeline.task.model, timeline.folder
    if scenario is None:
        return task_format(model, None, None)
    why = f"The run's data is read by code of its own, which runs only with --scenario {folder.scenario}"
    if options.scenario or is_built_in(scenario.data):
        try:
            return task_format(model, scenario.data, run_data(scenario, folder))
        except BadSetting as error:
            if options.scenario and options.reference is None:
                raise InputError(f"--scenario: {error}") from None
            why = f"The run's data is not at hand ({error})."
    if options.reference is None:
        notes.append(why)
    return task_format(model, scenario.data, None)


def _references(task: TaskFormat, options: TraceOptions, notes: list[str]) -> Samples | None:
    if options.reference is not None:
        remarks: list[str] = []
        references = read_inputs(options.reference, task, remarks)
        notes += [f"In the references: {remark}" for remark in remarks]
        return references
    if task.data is None:
        return None
    chosen = balanced(task.data.test)  # Before scaling, since the test split may be large.
    return Samples(task.data.inputs(chosen), chosen.y)
