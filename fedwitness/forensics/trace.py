"""`fedwitness.trace`: gathers a run's model, data and rules, and traces the mistakes on some inputs."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from fedwitness.fl_nodes.data.samples import DataSet, Samples

from ..auditing.supplied import Supplied
from ..errors import BadSetting, InputError
from ..experiment.data import earlier_defaults
from ..experiment.learner import TORCH_ENGINE
from ..runs.folder import PathLike, RunFolder
from ..runs.timeline import Timeline
from ..scenarios.schema import Scenario
from ..settings.groups import PlugIn
from .inputs.reading import Inputs, read_inputs
from .inputs.task_format import TaskFormat
from .run_data import first_of_each_class, held_out_references, is_built_in, run_data, task_format
from .run_scenario import stored_scenario


@dataclass(frozen=True)
class TraceOptions:
    """What the user gave beside the inputs. The code that these name may run."""

    reference: Inputs | None = None
    model: Any = None
    scenario: Scenario | None = None
    rules: Sequence[str | PlugIn] = ()
    secret: PathLike | None = None


def trace_run(timeline: Timeline, inputs: Inputs, options: TraceOptions) -> Any:
    """Trace the mistakes that the last closed round's model makes on these inputs."""
    task, folder, notes = timeline.task, timeline.folder, list[str]()
    if not timeline.closed:
        raise InputError(f"no round of {folder.path} has closed, so there is nothing to trace")
    if task.objective and task.targets != "classes":
        raise InputError(f"trace needs a classifier, and this task's objective is {task.objective.name!r:.80}")
    scenario = options.scenario or _stored(folder)
    task_form = _task_format(timeline, scenario, options, notes)
    samples = read_inputs(inputs, task_form, notes)
    references = _references(task_form, options, notes)

    from .network import built_in_entry, start_network
    from .tracing import trace_mistakes

    model = options.model or (options.scenario.model if options.scenario else built_in_entry(timeline, scenario))
    network = start_network(timeline, model, task_form, samples, notes)
    rules = [*options.rules, *(options.scenario.rules if options.scenario else ())]
    secret = options.secret or (folder.secret if os.access(folder.secret, os.R_OK) else None)
    return trace_mistakes(timeline, network, samples, references, Supplied.read(rules, secret))


def _stored(folder: RunFolder) -> Scenario | None:
    if not folder.scenario.is_file():
        return None
    scenario = stored_scenario(folder)
    return scenario.model_copy(update={"data": scenario.data.model_copy(update=earlier_defaults(scenario.data))})


def _task_format(timeline: Timeline, scenario: Scenario | None, options: TraceOptions, notes: list[str]) -> TaskFormat:
    """Load the run's data if that is possible. If not, `notes` say why, unless the user gave references."""
    model, folder = timeline.task.model, timeline.folder
    if scenario is None:
        return task_format(model, None, None)
    why = f"The run's data is read by code of its own, which runs only with --scenario {folder.scenario}"
    if options.scenario or is_built_in(scenario.data):
        try:
            return task_format(model, scenario.data, _load(scenario, folder))
        except BadSetting as error:
            if options.scenario and options.reference is None:
                raise InputError(f"--scenario: {error}") from None
            why = f"The run's data is not at hand ({error})."
    if options.reference is None:
        notes.append(why)
    return task_format(model, scenario.data, None)


def _load(scenario: Scenario, folder: RunFolder) -> DataSet:
    if not is_built_in(scenario.data):
        return run_data(scenario, folder)
    with ThreadPoolExecutor(1) as background:  # Importing torch is as slow as unpacking the data.
        loading = background.submit(run_data, scenario, folder)
        import_module(TORCH_ENGINE)
        return loading.result()


def _references(task: TaskFormat, options: TraceOptions, notes: list[str]) -> Samples | None:
    if options.reference is None:
        return held_out_references(task.data) if task.data else None
    remarks: list[str] = []
    references = read_inputs(options.reference, task, remarks)
    notes += [f"In the references: {remark}" for remark in remarks]
    return first_of_each_class(references)
