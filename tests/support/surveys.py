"""Plays a survey with the real server's and clients' sides, through a real gateway, in one process."""

import json
from types import SimpleNamespace

import numpy as np

from fedwitness.chaincode import records
from fedwitness.deployment import survey_server
from fedwitness.deployment.config import ClientConfig, ServerConfig
from fedwitness.deployment.own_setup import OwnSetup
from fedwitness.deployment.status import Status
from fedwitness.deployment.survey_client import SurveyClient
from fedwitness.errors import BadSetting
from fedwitness.experiment.data import load_data
from fedwitness.experiment.training import objective_of
from fedwitness.fl_nodes.events import ignore
from tests.support.history import member
from tests.support.running import write

TABLE = {"name": "csv", "label": "ill", "categorical": ["ward"]}


def patients(seed, rows=120, **changes):
    """Made-up columns by name. A change is a column, None to drop one, or a function of the usual column."""
    rng = np.random.default_rng(seed)
    table = {
        "age": rng.normal(50 + seed, 10, rows).round(),
        "chol": rng.normal(230, 45, rows).round(),
        "temp": rng.normal(37, 0.6, rows).round(1),
        "height": rng.normal(171, 9, rows).round(),
        "weight": rng.normal(78, 14, rows).round(),
        "smokes": (rng.random(rows) < 0.15 + 0.15 * seed).astype(int),
        "ward": np.resize(["east", "west", "north"], rows),
    }
    table["ill"] = np.where(table["age"] + rng.normal(0, 5, rows) > 52, "yes", "no")
    for name, change in changes.items():
        table[name] = change(table[name]) if callable(change) else change
    return {name: column for name, column in table.items() if column is not None}


def with_cells(value, count):
    """A change that puts `value` in a column's first rows."""
    return lambda column: [value] * count + list(column[count:])


def write_table(file, table):
    rows = [list(table), *zip(*table.values(), strict=True)]
    return str(write(file, "".join(",".join(map(str, row)) + "\n" for row in rows)))


class Log(Status):
    def __init__(self, config):
        super().__init__(config)
        self.text = ""

    def log(self, line):
        self.text += line + "\n"


class Stuck(Exception):
    """The server is still waiting, and no client has anything left to do."""


class Survey:
    """The clients take a turn whenever the server would sleep. It stands in for the server's register of callers."""

    def __init__(self, history, line, folder, monkeypatch):
        self.history, self._line, self._folder = history, line, folder
        self.silos, self.errors, self._aside, self._turns = {}, {}, set(), 0
        monkeypatch.setattr(survey_server, "time", SimpleNamespace(sleep=lambda seconds: self.turn()))

    def start(self, number, table, data=TABLE, **keys):
        """Start a client, or start it again. `table` is a file or its columns."""
        name = f"client-{number}"
        path = write_table(self._folder / f"{name}.csv", table) if isinstance(table, dict) else str(table)
        config = self._config(ClientConfig, name, data=data | {"path": path}, **keys)
        scenario = config.scenario()
        own = OwnSetup(scenario, [], load_data(scenario.data, ignore, objective_of(scenario).targets))
        role = SimpleNamespace(
            config=config,
            gateway=self._line(name),
            status=Log(config),
            task_id=self.history.task_id,
            admission=SimpleNamespace(
                task_id=self.history.task_id, server_key=self.history.signers["server"].identity.public_key
            ),
            calls=SimpleNamespace(leaving=lambda: None),
        )
        self.errors.pop(name, None)
        self.silos[name] = SimpleNamespace(client=SurveyClient(role, own), status=role.status, data=own.data)
        return self.silos[name]

    def start_all(self, *tables, **keys):
        for number, table in enumerate(tables):
            self.start(number, table, **keys)
        return self

    def agree(self, count=None, turns=12, **keys):
        """Run the server until the silos have agreed. Raises `Stuck` if that takes more `turns`."""
        config = self._config(ServerConfig, "server", **{"data": {"name": "csv"}} | keys)
        self.status, self._turns = Log(config), turns

        def await_members(meanwhile):
            while len(self.waiting()) < (count or len(self.silos)):
                meanwhile()
                self.turn()
            return self.waiting()

        task_id, gateway = self.history.task_id, self._line("server")
        return survey_server.agree_on_data(config.scenario(), task_id, await_members, gateway, self, self.status)

    def turn(self):
        if (turns := self._turns) <= 0:
            raise Stuck
        self._turns = turns - 1
        for name, silo in self.silos.items():
            if silo.client and name not in self.errors:
                self._aside.discard(name)
                try:
                    silo.client.answer()
                except BadSetting as error:
                    self.errors[name] = str(error)

    def waiting(self):
        names = sorted(self.silos.keys() - self._aside - self.errors.keys())
        return [records.Member(**member(self.history.signers[name])) for name in names]

    def set_aside(self, name, why):
        self._aside.add(name)
        self.status.log(f"{name}: {why}")

    def records(self):
        """The fields of all that is on the ledger."""
        return [envelope["fields"] for envelope in self.history.ledger.committed_after(0)[0]]

    def _config(self, kind, name, **keys):
        keys = {"name": name, "address": "127.0.0.1:1", "gateway": "127.0.0.1:2"} | keys
        return kind.read(write(self._folder / f"{name}.yaml", json.dumps(keys)))
