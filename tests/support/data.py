"""Reads a data set as a run does."""

from fedwitness.experiment.data import load_data
from fedwitness.fl_nodes.events import ignore
from tests.support.running import first_scenario


def load(name, path=None, **settings):
    return load_data(first_scenario({"data": {"name": name, "path": path, **settings}}).data, ignore)


def unscaled(data, samples):
    """A table's features in their own units, by what they stand for."""
    raw = samples.x * data.feature_std + data.feature_mean
    return {name: column.round(3).tolist() for name, column in zip(data.meaning, raw.T, strict=False)}
