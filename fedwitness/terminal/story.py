"""Prints a scripted demo for a room."""

import sys
import textwrap
from pathlib import Path

import typer

from ..demos.narrator import Narrator
from ..errors import InputError
from .output import INTERRUPTED, err, out, say, text

_WIDEST = 100


class TerminalNarrator(Narrator):
    """Numbers the acts. With `pause`, it waits for Enter before each but the first."""

    def __init__(self, pause: bool = False) -> None:
        self._pause, self._acts, self._is_after_prose = pause, 0, False

    def act(self, title: str) -> None:
        if self._pause and self._acts:
            out.print("\nPress Enter to go on.", style="dim", end="")
            if not sys.stdin.readline():
                raise InputError("--pause waits for Enter, and the input has ended")
        self._acts += 1
        out.print()
        say(text(f"{self._acts}. {title}", "bold"))

    def say(self, paragraph: str) -> None:
        say("\n" + textwrap.fill(paragraph, min(out.width, _WIDEST), break_on_hyphens=False))
        self._is_after_prose = True

    def show(self, line: str) -> None:
        say("\n" * self._is_after_prose, text(f"    {line}", "cyan"))
        self._is_after_prose = False


def tell_story(story: str | None, folder: Path | None, pause: bool, *, has_settings: bool) -> None:
    """Run `demo consortium`. `has_settings` says that it was given the options of the plain demo."""
    if story is None:
        raise InputError("--pause belongs to `fedwitness demo consortium`")
    if story != "consortium":
        raise InputError(f"there is no demo {story!r:.60}. Name `consortium`, or nothing for the demo on MNIST.")
    if has_settings:
        raise InputError("`demo consortium` follows a script, and takes neither --set nor --ledger")
    from ..demos.consortium import run_consortium_demo

    try:
        run_consortium_demo(folder, TerminalNarrator(pause))
    except KeyboardInterrupt:
        say("\nInterrupted. The demo has ended its processes.", console=err)
        raise typer.Exit(INTERRUPTED) from None
