"""Runs a ServerApp against a stand-in for Flower's grid, and stops it as it starts its strategy."""

import ast
import inspect
import linecache
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn
from unittest.mock import patch

from flwr.app import Context
from flwr.server import Server, SimpleClientManager
from flwr.server.server import init_defaults
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

from .legacy_api import LegacyServer
from .message_api import MessageServer
from .strategies import built_in_name, refusal

_MOST_POLLS = 20
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)


class _Stop(BaseException):
    """Ends the ServerApp, past any `except Exception` of its own."""

    def __init__(self, found: MessageServer | LegacyServer | str) -> None:
        #: What it started, or why it is refused.
        self.found = found
        self.frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        self.lines = [frame.f_lineno for frame in self.frames]
        self.locals = [dict(frame.f_locals) for frame in self.frames]


class _Grid:
    """Lists the nodes, and takes no message."""

    def __init__(self, node_ids: list[int]) -> None:
        self._node_ids = node_ids
        self._polls = 0

    def get_node_ids(self) -> list[int]:
        self._polls += 1
        if self._polls > _MOST_POLLS:
            raise _Stop(f"the ServerApp keeps waiting for more than {len(self._node_ids)} nodes. Raise clients.count.")
        return list(self._node_ids)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _Stop(f"the ServerApp uses grid.{name} itself. Only the rounds of one built-in strategy can be run.")


def capture(app: ServerApp, context: Context, node_ids: list[int]) -> MessageServer | LegacyServer:
    """Return what the app starts its strategy with. Raises `BadSetting` if its rounds would be any others."""
    grid, signature = _Grid(node_ids), inspect.signature(Strategy.start)

    def start(*args: Any, **options: Any) -> NoReturn:
        given = signature.bind(*args, **options)
        given.apply_defaults()
        del given.arguments["grid"]
        raise _Stop(MessageServer(given.arguments.pop("self"), **given.arguments))

    try:
        with (
            patch.object(Strategy, "start", start),
            patch.object(sys.modules[ServerApp.__module__], "start_grid", _start_components),
            patch.object(DefaultWorkflow, "__call__", _start_workflow),
        ):
            app(grid, context)
    except _Stop as stop:
        for variables in stop.locals:  # A strategy with a `start` of its own is refused for that.
            if isinstance(variables.get("self"), Strategy):
                built_in_name(variables["self"])
        if isinstance(stop.found, str):
            raise refusal(stop.found) from None
        built_in_name(stop.found.strategy)
        for frame, line, variables in zip(stop.frames, stop.lines, stop.locals, strict=True):
            if not frame.f_globals.get("__name__", "").startswith(("flwr.", "fedwitness.")):
                _require_last_use(frame, line, {name for name, value in variables.items() if value is grid})
        return stop.found
    raise refusal("the ServerApp returned without starting a strategy")


def _start_components(*, grid: _Grid, **components: Any) -> NoReturn:
    server, config = init_defaults(**components)
    if type(server) is not Server:
        raise _Stop(f"the server {type(server).__name__} has rounds of its own, which would not run")
    _start_legacy(server.strategy, config, server.client_manager())


def _start_workflow(workflow: DefaultWorkflow, grid: _Grid, context: Any) -> NoReturn:
    for name, usual in vars(DefaultWorkflow()).items():
        if (step := getattr(workflow, name)) is not usual:
            raise _Stop(f"the {name} {getattr(step, '__name__', type(step).__name__)} would not run. Remove it.")
    _start_legacy(context.strategy, context.config, context.client_manager)


def _start_legacy(strategy: Any, config: Any, manager: Any) -> NoReturn:
    if type(manager) is not SimpleClientManager:
        raise _Stop(f"the client manager {type(manager).__name__} would not run. Use --set server.selector instead.")
    raise _Stop(LegacyServer(strategy, config.num_rounds, config.round_timeout))


def _require_last_use(frame: FrameType, line: int, names: set[str]) -> None:
    """Refuse a function that may use the grid again after this line, since the rest of it never runs."""
    code = frame.f_code
    if not names:
        return
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and _holds(node, line)]
    for later in _run_after(functions[-1], line) if functions else ():
        for node in ast.walk(later):
            if isinstance(node, ast.Name) and node.id in names:
                raise refusal(
                    f"{code.co_name} may use the grid again after its strategy, in line {node.lineno} of "
                    f"{code.co_filename}. Only the rounds of one call can be run."
                )


def _run_after(parent: ast.AST, line: int) -> Iterator[ast.AST]:
    """Yield the loops around a line, and the statements that follow it in each block around it."""
    for _, value in ast.iter_fields(parent):
        block = [node for node in (value if isinstance(value, list) else [value]) if isinstance(node, ast.AST)]
        for place, node in enumerate(block):
            if _holds(node, line):
                yield from [node] if isinstance(node, _LOOPS) else _run_after(node, line)
                yield from block[place + 1 :] if isinstance(node, ast.stmt) else ()


def _holds(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0))
