"""Which of a scenario's names are not built in."""

from ..plugins.experiments import ATTACK, DATA, METRIC, MODEL, PARTITION
from ..plugins.files import split_file_reference
from ..plugins.rules import AGGREGATOR, DEFENSE, SELECTOR
from .schema import Scenario


def own_plug_ins(scenario: Scenario) -> list[str]:
    data, server = scenario.data, scenario.server
    kinds = [(MODEL, scenario.model), (DATA, data), (PARTITION, data.partition)]
    kinds += [(AGGREGATOR, server.aggregator), (SELECTOR, server.selector)]
    for kind, entries in (ATTACK, scenario.attacks), (DEFENSE, scenario.defenses), (METRIC, scenario.metrics):
        kinds += [(kind, entry) for entry in entries]
    names = [entry.name for kind, entry in kinds if entry.name not in kind.built_in]
    return [*names, *filter(None, [data.downloader, data.shaper])]


def own_files(scenario: Scenario) -> list[str]:
    return sorted({reference[0] for name in own_plug_ins(scenario) if (reference := split_file_reference(name))})
