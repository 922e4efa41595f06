"""Reads a run's scenario. The folder may be anyone's, so its code runs only if the user names it."""

from ..errors import BadSetting, InputError
from ..experiment.data import earlier_defaults
from ..runs.folder import RunFolder
from ..scenarios.loading import Origin, Source, load_plan
from ..scenarios.own_code import own_plug_ins
from ..scenarios.schema import Scenario
from ..settings.yaml_text import read_yaml_file


def stored_scenario(folder: RunFolder) -> Scenario:
    """Read the scenario as the run wrote it. Nothing that it names is loaded."""
    if not folder.scenario.is_file():
        raise InputError(f"{folder.scenario} is missing. Name the run's scenario with --scenario.")
    try:
        return Scenario.check(read_yaml_file(folder.scenario))
    except BadSetting as error:
        raise Origin(str(folder.scenario), ()).blame(error) from None


def as_it_ran(folder: RunFolder) -> Scenario | None:
    """Return the stored scenario, if there is one, with the data settings of the release that wrote it."""
    if not folder.scenario.is_file():
        return None
    scenario = stored_scenario(folder)
    return scenario.model_copy(update={"data": scenario.data.model_copy(update=earlier_defaults(scenario.data))})


def read_scenario(folder: RunFolder, given: Source | None) -> Scenario:
    """Load a run's scenario. The folder may be anyone's, so it runs code or sends anchors only if it is `given`."""
    if given is None and ((own := own_plug_ins(stored := stored_scenario(folder))) or stored.anchor):
        raise InputError(
            f"the run's scenario would {f'run {own[0]}' if own else 'send anchors from your account'}. "
            f"If you trust it, start the debugger with --scenario {folder.scenario}"
        )
    plan = load_plan(given or folder.scenario)
    if plan.axes:
        raise InputError(f"{given} is a sweep. Name the scenario of one run, such as {folder.scenario}")
    scenario = plan.runs[0][1]
    if folder.scenario.is_file() and (data := stored_scenario(folder).data).name == scenario.data.name:
        return scenario.model_copy(update={"data": scenario.data.model_copy(update=earlier_defaults(data))})
    return scenario
