"""The debugger's commands, at a prompt or from a script."""

import cmd
import glob
import os
import shlex
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedwitness.fl_nodes.data.download import cache_folder

from ..debugger.secure_groups import NO_REPAIR
from ..debugger.session import Debugger
from ..errors import FedwitnessError, InputError, suggestion
from ..runs.secure_rounds import group_members
from . import debug_views as views
from . import reports
from .output import INTERRUPTED, err, out, say, text
from .trace_cli import print_trace

MAX_SCRIPT_BYTES = 2**20
_ALIASES = {"b": "break", "c": "continue", "cont": "continue", "n": "next", "s": "step", "l": "ls", "w": "where"}
_ALIASES |= {"h": "help", "?": "help", "q": "quit", "exit": "quit", "EOF": "quit", "agg": "evaluate"}
_REPEATED = ("next", "back", "step", "continue")
_WORDS = {
    "break": ["round", "if", "falls", "rises", "accused"],
    "step": ["in", "out", "next", "back"],
    "evaluate": ["without", "--mean"],
    "localize": ["--method", "--faults", "feddebug"],
    "trace": ["--reference"],
    "remove": ["accused"],
    "restart": ["--once", "--out"],
}
_TAKE_CLIENTS = ("break", "step", "evaluate", "remove", "restore")
_TAKE_NOTHING = ("continue", "next", "back", "ls", "where", "pause", "resume", "quit")


def read_script(path: Path) -> list[tuple[str, str]]:
    """Read a script, and return each line with its place for error messages."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(MAX_SCRIPT_BYTES + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8. Save it as that')}"
        ) from None
    if len(content) > MAX_SCRIPT_BYTES:
        raise InputError(f"{path} is longer than {MAX_SCRIPT_BYTES} characters")
    return [(f"{path}, line {n}", line) for n, line in enumerate(content.split("\n"), 1)]


class Shell(cmd.Cmd):
    """Runs the commands. The docstring of each `do_` method is its help."""

    prompt = "(fedwitness) "

    def __init__(self, debugger: Debugger, scenario: Path | None) -> None:
        super().__init__()
        self.debugger = debugger
        self._scenario = scenario
        self._last = ""

    def play(self, lines: Iterable[tuple[str, str]]) -> None:
        """Run a script. The first error ends it, since later commands would act on the wrong round."""
        for where, line in lines:
            if line.strip() and not line.lstrip().startswith("#"):
                say(text(self.prompt + line.strip(), "dim"))
                try:
                    if self._execute(line):
                        return
                except FedwitnessError as error:
                    raise type(error)(f"{where}: {error}") from None

    def interact(self) -> None:
        import readline

        history = cache_folder() / "debug-history"
        readline.set_completer_delims(" ,")
        readline.set_history_length(1000)
        with suppress(OSError):  # A prompt without its history is still a prompt.
            readline.read_history_file(history)
        for number in signal.SIGTERM, signal.SIGHUP:  # Ctrl-C only gives the prompt back, and these must end it.
            if signal.getsignal(number) == signal.default_int_handler:
                signal.signal(number, lambda *_: sys.exit(INTERRUPTED))
        views.print_where(self.debugger)
        say("Type help for the commands.")
        while True:
            try:
                self.cmdloop()
                break
            except KeyboardInterrupt:
                out.print()
        with suppress(OSError):
            history.parent.mkdir(parents=True, exist_ok=True)
            readline.write_history_file(history)

    def onecmd(self, line: str) -> bool:
        try:
            return self._execute(line.strip() or self._last)
        except (FedwitnessError, OSError) as error:
            say(text("Error: ", "bold red"), str(error), console=err)
            return False

    def completedefault(self, *typed: Any) -> list[str]:
        start, command = typed[0], _ALIASES.get(first := typed[1].split()[0], first)
        if command == "trace" and not start.startswith("-"):
            return [path + "/" * os.path.isdir(path) for path in glob.glob(f"{glob.escape(start)}*")]
        words = [*_WORDS.get(command, ()), *(self.debugger.timeline.clients if command in _TAKE_CLIENTS else ())]
        if command in ("evaluate", "remove", "restore") and self.debugger.timeline.tasks:
            words += group_members(self.debugger.timeline)
        if command == "break":
            timeline = self.debugger.timeline
            words += dict.fromkeys([timeline.task.metric if timeline.tasks else "accuracy", "loss", "excluded"])
        return [word for word in words if word.startswith(start)]

    def _execute(self, line: str) -> bool:
        lexer = shlex.shlex(line, posix=True)
        # An apostrophe or a # belongs to a reason, and a comment needs a space on each side.
        lexer.whitespace_split, lexer.whitespace, lexer.quotes, lexer.commenters = True, " \t\r\n\xa0", '"', ""
        try:
            words = list(iter(lambda: lexer.get_token() or "#", "#"))
        except ValueError as error:
            raise InputError(f"cannot read this line: {str(error).lower()}") from None
        if not words:
            return False
        name, commands = _ALIASES.get(words[0], words[0]), self._commands()
        if name not in commands:
            raise InputError(f"there is no command {name!r:.40}. {suggestion(name, commands)}")
        if name in _TAKE_NOTHING and words[1:]:
            raise InputError(f"{name} takes nothing after it")
        self._last = line if name in _REPEATED else ""
        return bool(getattr(self, f"do_{name}")(words[1:]))

    def _commands(self) -> list[str]:
        return [name.removeprefix("do_") for name in vars(Shell) if name.startswith("do_")]

    def do_break(self, words: list[str]) -> None:
        """break [ROUND] [CLIENT] [if CONDITION]: set a breakpoint, or with nothing list them
        A condition is a figure with < <= > >= or == and a number, or with `falls` or `rises` and by how much.
        The figures are the columns of metrics.csv, reported_training_loss, and `accused`, which localize counts.
        Examples: break 5    break 5 client-3    break if accused > 0
        break if accuracy falls 0.02    break if rmse rises"""
        if not words:
            say("\n".join(map(str, self.debugger.breakpoints)) or "There is no breakpoint.")
            return
        cut = words.index("if") if "if" in words else len(words)
        places = [word for word in words[:cut] if word not in ("round", "client")]
        rounds, clients = [w for w in places if w.isdecimal()], [w for w in places if not w.isdecimal()]
        if len(rounds) > 1 or len(clients) > 1:
            raise InputError("a breakpoint takes one round, one client, and a condition after `if`")
        condition = " ".join(words[cut + 1 :]) if words[cut:] else None
        point = self.debugger.break_at(_number(rounds) if rounds else None, next(iter(clients), None), condition)
        say(f"Set {point}")

    def do_clear(self, words: list[str]) -> None:
        """clear [NUMBER]: delete that breakpoint, or all"""
        self.debugger.clear(_number(words) if words else None)

    def do_continue(self, words: list[str]) -> None:
        """continue: go on until a breakpoint fires or the run ends
        On a live run it waits for new rounds, and ends a pause if it must. Ctrl-C gives the prompt back."""
        if not self.debugger.cont():
            say("The run has no more rounds.")
        if self.debugger.stop:
            views.print_stop(self.debugger)

    def do_next(self, words: list[str]) -> None:
        """next: go to the next round or, inside a round, the next client"""
        self.debugger.next()
        views.print_stop(self.debugger)

    def do_back(self, words: list[str]) -> None:
        """back: go to the round or the client before"""
        self.debugger.back()
        views.print_stop(self.debugger)

    def do_step(self, words: list[str]) -> None:
        """step in [CLIENT] | out | next | back: go in to the round's clients, and out again"""
        match words:
            case ["next" | "back" as move]:
                getattr(self.debugger, move)()
            case ["out"]:
                self.debugger.step_out()
            case [] if self.debugger.stop is None or self.debugger.stop.client:
                self.debugger.next()
            case [] | ["in"]:
                self.debugger.step_in()
            case ["in", client]:
                self.debugger.step_in(client)
            case _:
                raise InputError("write step in, step in CLIENT, step out, step next or step back")
        views.print_stop(self.debugger)

    def do_goto(self, words: list[str]) -> None:
        """goto ROUND: go to that round"""
        self.debugger.goto(_number(words))
        views.print_stop(self.debugger)

    def do_ls(self, words: list[str]) -> None:
        """ls: list the round's clients with their records"""
        views.print_clients(self.debugger.here, self.debugger.timeline)

    def do_where(self, words: list[str]) -> None:
        """where: show the run, and the place in it"""
        self.debugger.refresh()
        views.print_where(self.debugger)
        if self.debugger.stop:
            views.print_stop(self.debugger)

    def do_evaluate(self, words: list[str]) -> None:
        """evaluate [CLIENT]... [without CLIENT...] [--mean]: aggregate some of the round's models, and score that
        It uses the task's rules as they stood, or with --mean the weighted mean alone. With no client named, it takes
        all usable models but for those that you removed. Inside a round, it takes the mean of those up to here.
        Under secure aggregation it takes only whole sums: evaluate without group-1"""
        names = _names([word for word in words if word != "--mean"])
        cut = names.index("without") if "without" in names else len(names)
        result = self.debugger.evaluate(names[:cut] or None, names[cut + 1 :], mean="--mean" in words)
        views.print_evaluation(result, self.debugger.timeline.task)

    def do_localize(self, words: list[str]) -> None:
        """localize [--method feddebug --faults N]: find the round's faulty clients"""
        method, faults = _option(words, "--method"), _option(words, "--faults")
        if words:
            raise InputError(f"localize takes only --method and --faults, not {words[0]!r:.40}")
        found = self.debugger.localize(method or "default", _number([faults]) if faults else None)
        reports.print_localisation([found], in_full=True)

    def do_trace(self, words: list[str]) -> None:
        """trace FILE [--reference FILE]: find who taught the last model its mistakes on these inputs
        FILE is an .npz with x and the right labels y, or a table. `remove accused` and `restart` then repair it."""
        reference = _option(words, "--reference")
        if len(words) != 1 or words[0].startswith("--"):
            raise InputError('write trace FILE, or trace FILE --reference FILE. Put a name with spaces in "quotes".')
        print_trace(found := self.debugger.trace(words[0], reference))
        if found.accused:
            say(NO_REPAIR if found.groups else "To train again without the accused: remove accused, and then restart.")

    def do_remove(self, words: list[str]) -> None:
        """remove CLIENT... | accused: leave these out of evaluate and restart
        The accused are those of the last trace or, if localize was used since, those that it finds in this round.
        Under secure aggregation it takes only whole groups: remove group-1"""
        if not words:
            raise InputError("name the clients to remove, or write `remove accused`")
        self.debugger.remove(*(self.debugger.accused if words == ["accused"] else _names(words)))
        effect = "The run changes only with restart"
        if self.debugger.timeline.task.secure:
            effect = "Only evaluate leaves them out"
        elif first := self.debugger.first_accused_round:
            effect += f", which goes back to round {first}, the first with an update of the accused"
        say(f"Removed: {views.some(self.debugger.removed)}. {effect}.")

    def do_restore(self, words: list[str]) -> None:
        """restore [CLIENT]...: undo remove, for these or for all"""
        self.debugger.restore(*_names(words))
        say(f"Removed: {views.some(self.debugger.removed)}.")

    def do_restart(self, words: list[str]) -> None:
        """restart [--once] [--out DIR] [REASON]: close this round again without the removed clients, and train on
        The repair is a new task in a new folder, and the debugger moves there. A live run is stopped first.
        If a trace accused one of them, it goes back to that client's first round.
        With --once it closes only this round again, and does not bar them. The reason goes on the ledger."""
        folder, reason = _option(words, "--out"), [word for word in words if word != "--once"]
        if unknown := [word for word in reason if word.startswith("--")]:
            raise InputError(f"restart has no option {unknown[0]!r:.40}. {suggestion(unknown[0], _WORDS['restart'])}")
        from .live import RunDisplay

        old = self.debugger
        with RunDisplay() as display:
            result = old.restart(" ".join(reason), folder, once="--once" in words, watch=display)
        reports.print_result(result)
        reports.print_warnings(result)
        self.debugger = Debugger(result.folder, self._scenario)
        parent = self.debugger.timeline.task.repairs
        assert parent
        self.debugger.goto(parent.round_id)
        for point in old.breakpoints:
            self.debugger.break_at(point.round_id, point.client, point.condition)
        old.close()
        say(f"The debugger is now at round {self.debugger.here.round_id} of the repair.")

    def do_pause(self, words: list[str]) -> None:
        """pause: keep a live run from closing its round, until resume or quit"""
        self.debugger.pause()
        say("Paused.")

    def do_resume(self, words: list[str]) -> None:
        """resume: end a pause, list the rounds recorded since this one, and go to the newest"""
        first = self.debugger.stop.round_id + 1 if self.debugger.stop else 1
        if newest := self.debugger.resume():
            for number in range(first, newest.round_id):
                say(views.headline(self.debugger.goto(number), self.debugger))
            self.debugger.goto(newest.round_id)
            views.print_stop(self.debugger)

    def do_help(self, words: Any) -> None:
        """help [COMMAND]: explain the commands"""
        names = [_ALIASES.get(word, word) for word in words] or self._commands()
        if unknown := [name for name in names if name not in self._commands()]:
            raise InputError(f"there is no command {unknown[0]!r:.40}. {suggestion(unknown[0], self._commands())}")
        for name in names:
            first, *more = getattr(self, f"do_{name}").__doc__.splitlines()
            usage, _, about = first.partition(": ")
            say(text(usage, "bold"), f"\n    {about}", *(f"\n    {line.strip()}" for line in more if words))
        if not words:
            say("Short forms: b, c, n, s, l, w, h, q. Tab completes, and an empty line repeats the last step.")

    def do_quit(self, words: list[str]) -> bool:
        """quit: leave, and let a paused run go on"""
        return True


def lines_of_stdin() -> Iterable[tuple[str, str]]:
    return ((f"line {n}", line) for n, line in enumerate(sys.stdin, 1))


def _number(words: list[str]) -> int:
    if len(words) != 1 or not words[0].isdecimal() or len(words[0]) > 9:
        raise InputError(f"expected one whole number, not {' '.join(words)!r:.40}")
    return int(words[0])


def _names(words: list[str]) -> list[str]:
    return " ".join(words).replace(",", " ").split()


def _option(words: list[str], name: str) -> str | None:
    """Remove an option from `words`, and return its value."""
    if name not in words:
        return None
    place = words.index(name)
    if place + 1 == len(words):
        raise InputError(f"{name} needs a value")
    value = words[place + 1]
    del words[place : place + 2]
    return value
