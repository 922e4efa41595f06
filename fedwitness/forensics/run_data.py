"""Finds what a run's folder or scenario says of its data, for `trace` and `export`."""

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.data.targets import MAX_CLASSES
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.randomness import generator, seed_libraries
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting, InputError
from ..experiment.data import load_data
from ..experiment.encoding import as_the_task_reads_it
from ..experiment.reading import declared_reading
from ..inference.inputs.task_format import TaskFormat
from ..plugins.experiments import DATA
from ..runs.folder import RunFolder
from ..runs.results import read_summary
from ..scenarios.schema import Data, Scenario
from .run_scenario import as_it_ran


def is_built_in(settings: Data) -> bool:
    """Whether reading this data runs no code of a user's."""
    return settings.name in DATA.built_in and not (settings.shaper or settings.downloader)


def run_data(scenario: Scenario, folder: RunFolder) -> DataSet:
    """Load the scenario's data. Raises `BadSetting` if it is gone, or is not what the run was trained on."""
    if not is_built_in(scenario.data):  # As in the run, since a user's reader may draw its samples.
        seed_libraries(generator(scenario.seed, 0, SERVER, "libraries/data"))
    data, summary = load_data(scenario.data, ignore), read_summary(folder)
    if summary and summary.data_sha256 and summary.data_sha256 != data.digest():
        raise BadSetting("data", f"these are not the samples that {folder.path} was trained on")
    return data


def task_format(model: records.ModelSpec, settings: Data | None, data: DataSet | None) -> TaskFormat:
    """Join what the ledger and the data say. Raises `BadSetting` if the data does not fit the task."""
    if data is None:
        if not (model.encoding and model.input_shape):
            raise InputError(
                "this early ledger does not say how its inputs are encoded. Give --scenario, with its data."
            )
        if model.encoding.classes > MAX_CLASSES:
            raise InputError(f"the task declares more than {MAX_CLASSES} classes")
        return TaskFormat(model, model.encoding, settings)
    own = encoding_of(data), list(data.mean), list(data.std)
    if model.encoding and own != (model.encoding, model.input_mean, model.input_std):
        data = as_the_task_reads_it(data, model)
    model = model.model_copy(update={"input_shape": model.input_shape or list(data.input_shape)})
    return TaskFormat(model, model.encoding or own[0], settings, data)


def with_encoding_of_data(model: records.ModelSpec, folder: RunFolder) -> records.ModelSpec:
    """Add to an early task's model what later ones declare. Only a built-in reader runs for that."""
    problem = "this early ledger does not say how its inputs are encoded, and"
    if not ((scenario := as_it_ran(folder)) and is_built_in(scenario.data)):
        advice = "fedwitness.load_model gives the weights."
        raise InputError(f"{problem} {folder.path} has no scenario with a built-in data set. {advice}")
    try:
        task = task_format(model, scenario.data, run_data(scenario, folder))
    except BadSetting as error:
        raise InputError(f"{problem} the data of {folder.scenario} is not at hand: {error}") from None
    return task.model.model_copy(update={"encoding": task.encoding, "reading": declared_reading(scenario.data)})
