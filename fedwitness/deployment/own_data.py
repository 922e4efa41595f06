"""Gives a silo's samples as its task reads them, and stores how, so that `disclose` can read them again."""

from pathlib import Path
from typing import Literal

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.samples import DataSet, Samples

from ..experiment.data import share_data
from ..experiment.encoding import as_the_task_reads_it
from ..runs.folder import replacing, write_json
from ..scenarios.resolving import as_written
from ..scenarios.schema import Scenario
from ..settings.yaml_text import write_yaml

SETTINGS, READING = "settings.yaml", "reading.json"


class Reading(records.Strict):
    """reading.json: the task's model, which says how data is encoded, and the silo's share of its data, if any."""

    format: Literal[1] = 1
    model: records.ModelSpec
    share: int | None

    def samples(self, scenario: Scenario, data: DataSet) -> tuple[DataSet, tuple[Samples, Samples]]:
        """Return the data in the task's encoding, and the silo's training samples and test samples."""
        share = None if self.share is None else share_data(scenario, data)[self.share]
        data = as_the_task_reads_it(data, self.model)
        return data, (data.train[share.train], data.test[share.test]) if share else (data.train, data.test)

    def write(self, scenario: Scenario, folder: Path) -> None:
        """Store it in a role's own folder, beside the settings that name the data. No sample is copied."""
        with replacing(folder / SETTINGS) as draft:
            draft.write_text(write_yaml(as_written(scenario)), "utf-8")
        write_json(folder / READING, self.model_dump())
