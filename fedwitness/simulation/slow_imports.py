"""Names the slow imports that a run would make only when it needs them, so that they can be made ahead of that.

Each is a module, or `module:function` for a function that imports one. None starts a thread or a GPU.
"""

from collections.abc import Iterable
from pkgutil import resolve_name

from cryptography.hazmat.backends import default_backend

from ..scenarios.privacy_checks import adds_privacy_noise, uses_dp_sgd
from ..scenarios.schema import Scenario

_OF_EVERY_LAUNCHER = (
    "fedwitness.fl_nodes.learning.torch_engine",
    "multiprocessing.popen_fork",
    "multiprocessing.sharedctypes",
    "encodings.idna",
)


def runner_imports(scenario: Scenario) -> list[str]:
    """Return those of the process that writes the results."""
    return ["fedwitness.reporting.run_page"] * scenario.report + ["dp_accounting"] * adds_privacy_noise(scenario)


def run_imports(scenario: Scenario) -> list[str]:
    """Return those of all of a run's processes, but for those that every launcher has."""
    opacus = "fedwitness.fl_nodes.learning.record_gradients:import_opacus"
    return runner_imports(scenario) + [opacus] * uses_dp_sgd(scenario)


def import_all(names: Iterable[str]) -> None:
    for name in names:
        if callable(found := resolve_name(name if ":" in name else f"{name}:")):
            found()


def import_for_launchers() -> None:
    import_all(_OF_EVERY_LAUNCHER)
    default_backend()  # cryptography imports it at the first use of a key.
