"""Writes the consortium demo's folder: made-up patients, a config for each role, and a README."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedwitness.network.fabric.plan import free_port

ROUNDS, CHEATING_ROUND, ATTACK = 8, 5, "replace-global"
LABEL = "made_up_fever"
ATTACK_FILE = "cheat.yaml"


@dataclass(frozen=True)
class Hospital:
    """A fictional hospital. `name` is that of its silo."""

    name: str
    title: str
    patients: int
    mean_age: int

    @property
    def table(self) -> str:
        return f"data/made-up-{self.name}.csv"


HOSPITALS = (
    Hospital("lilliput", "Lilliput General", 400, 38),
    Hospital("neverland", "Neverland Infirmary", 300, 52),
    Hospital("wonderland", "Wonderland Clinic", 500, 64),
)

_GATEWAY = """\
# The gateway keeps the ledger. It sees signed records, and never a patient or a model.
address: {gateway}
folder: state/gateway
mailbox: mailbox
"""
_SERVER = """\
# The coordinating server. It has no patients, so its `data` has no `path`.
address: {address}
gateway: {gateway}
folder: state/server
data: {{name: csv, label: {label}, categorical: [smoker]}}
rounds: {rounds}
clients: {{count: {count}, learning_rate: 0.02}}
secure_aggregation: {{min_clients: {count}}}   # only the sum over all the hospitals can be unmasked
"""
_HOSPITAL = """\
# {title}, a fictional hospital. Its table is made up.
name: {name}
address: {address}
gateway: {gateway}
folder: state/{name}
mailbox: mailbox
data: {{name: csv, path: {table}, label: {label}, categorical: [smoker]}}
secure_aggregation: {{min_clients: {count}}}   # it refuses a task that would unmask a smaller sum
"""
_CHEAT = f"""\
# What the server does when it is started with `--attacks {ATTACK_FILE}`. Without that option it is honest.
attacks:
  - {{name: {ATTACK}, from_round: {CHEATING_ROUND}, to_round: {CHEATING_ROUND}}}
"""
_README = """\
This folder was written by `fedwitness demo consortium`.
The hospitals are fictional. Their patients and the illness are random numbers, and say nothing about medicine.

*.yaml     a config for each role, and the attack in {attack_file}
data/      each hospital's table
mailbox/   the requests to join, and the owner's answers
state/     each role's own folder, with its private key
logs/      what each role and each command wrote
outsider/  all that the outsider was given

To train again with an honest server, run this here:

    rm -r state mailbox
{commands}
    kill $gateway

Add `--attacks {attack_file}` to the server's command to make it cheat again.
For your own consortium, change each `data` and `address`, and give each config to its own host.
"""


def write_folder(folder: Path) -> None:
    """Fill an empty folder. The roles get free ports on this machine's loopback."""
    (folder / "data").mkdir()
    shared = {"gateway": _free_address(), "label": LABEL, "rounds": ROUNDS, "count": len(HOSPITALS)}
    files = {
        "README.txt": _README.format(attack_file=ATTACK_FILE, commands="\n".join(f"    {c}" for c in _commands())),
        "gateway.yaml": _GATEWAY.format(**shared),
        "server.yaml": _SERVER.format(**shared, address=_free_address()),
        ATTACK_FILE: _CHEAT,
    }
    for number, hospital in enumerate(HOSPITALS):
        own = {"name": hospital.name, "title": hospital.title, "table": hospital.table, "address": _free_address()}
        files[f"{hospital.name}.yaml"] = _HOSPITAL.format(**shared, **own)
        files[hospital.table] = _patients(hospital, np.random.default_rng(number))
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def _free_address() -> str:
    return f"127.0.0.1:{free_port()}"


def _commands() -> list[str]:
    names = [hospital.name for hospital in HOSPITALS]
    return [
        "fedwitness silo request gateway gateway.yaml",
        *(f"fedwitness silo request client {name}.yaml" for name in names),
        "fedwitness silo admit server.yaml mailbox/*.request",
        "fedwitness serve gateway gateway.yaml & gateway=$!",
        *(f"fedwitness serve client {name}.yaml &" for name in names),
        "fedwitness serve server server.yaml",
    ]


def _patients(hospital: Hospital, rng: np.random.Generator) -> str:
    """Draw a table in which the illness is likelier with age, temperature, pulse and smoking."""
    count = hospital.patients
    age = rng.normal(hospital.mean_age, 12, count).clip(18, 95)
    temperature, pulse = rng.normal(37.4, 0.7, count), rng.normal(78, 11, count)
    pressure, smokes = rng.normal(100 + age / 2, 12), rng.random(count) < 0.3
    risk = (age - 52) / 10 + (temperature - 37.4) / 0.3 + (pulse - 78) / 8 + 2 * (smokes - 0.3)
    is_ill = risk + rng.logistic(size=count) > 0
    words = np.array(["no", "yes"])
    rows = zip(age, temperature, pulse, pressure, words[smokes.astype(int)], words[is_ill.astype(int)], strict=True)
    header = f"age,temperature,pulse,blood_pressure,smoker,{LABEL}\n"
    return header + "".join("{:.0f},{:.1f},{:.0f},{:.0f},{},{}\n".format(*row) for row in rows)
