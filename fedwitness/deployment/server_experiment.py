"""A deployed server's experiment: it shares out no data, and its noise comes from the operating system."""

import secrets

from pydantic import TypeAdapter

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.data.sharing import Share
from fedwitness.fl_nodes.data.survey.stand_in import stand_in
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.randomness import generator
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..experiment.experiment import UnforkedExperiment
from ..experiment.start_from import Source, read_source
from ..runs.folder import RunFolder, replacing
from ..scenarios.schema import Scenario
from .private_files import reading


class ServerExperiment(UnforkedExperiment):
    """A deployed server's data, model and rules. An earlier task's model, `parent`, takes the place of `start_from`.

    A server with no data gives the `agreed` encoding, and builds its model on made-up rows.
    """

    def __init__(
        self, scenario: Scenario, home: RunFolder, emit: Emit, parent: Source | None, agreed: records.Encoding | None
    ) -> None:
        self._home, self._parent, self.has_data = home, parent, agreed is None
        if agreed:
            super().__init__(scenario, emit, load=lambda settings, emit, targets: (stand_in(agreed, targets), ""))
        else:
            super().__init__(scenario, emit)

    def _read_source(self, begun: RunFolder | None) -> Source | None:
        return self._parent or read_source(self.scenario)

    def _share_out(self, root_size: int) -> tuple[dict[str, Share], Samples | None]:
        rows = generator(self.scenario.seed, 0, SERVER, "root").permutation(len(self.data.train))[:root_size]
        if len(rows) < root_size:
            raise BadSetting("server.aggregator", f"it needs {root_size} training samples of the server's own")
        return {}, self.data.train[rows] if root_size else None

    def _draw_secret(self) -> str:
        if not (self._home.secret.exists() or self._home.deployed_task.exists()):
            with replacing(self._home.secret) as draft:
                draft.write_text(secrets.token_hex(32) + "\n", encoding="ascii")
        with reading(self._home.secret) as file:
            return TypeAdapter(records.Digest).validate_python(file.read_text("ascii").strip())
