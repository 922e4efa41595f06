"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder or an evidence folder.")]
Out = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="A new or empty folder. Default: runs/NAME-TIME.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as clients.count=10."),
]
Rpc = Annotated[str | None, typer.Option("--rpc", metavar="URL", help="An EVM node. Default: FEDWITNESS_EVM_RPC.")]
Ray = Annotated[str | None, typer.Option("--ray", metavar="ADDRESS", help="Spread a sweep over this Ray cluster.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Round = Annotated[int | None, typer.Option("--round", metavar="N", min=1, help="Only this round.")]
Checkpoint = Annotated[
    Path | None, typer.Option("--checkpoint", metavar="FILE", help="A checkpoint.json that was kept elsewhere.")
]
Rules = Annotated[
    list[str] | None,
    typer.Option("--rule", metavar="FILE.py:OBJECT", help="A rule of your own that it may run, or its .object file."),
]
Secret = Annotated[Path | None, typer.Option("--secret", metavar="FILE", help="The server's noise.secret.")]
Disclosures = Annotated[
    list[Path] | None,
    typer.Option("--disclosure", metavar="FILE", help="Also train again the client that wrote this file."),
]
ReplayedRounds = Annotated[
    list[int] | None, typer.Option("--round", metavar="N", min=1, help="Replay only this round. Repeat for more.")
]
Reference = Annotated[
    Path | None,
    typer.Option(
        "--reference", metavar="FILE", help="Ordinary labelled inputs for trace. Default: the run's test data."
    ),
]
Model = Annotated[
    str | None, typer.Option("--model", metavar="FILE.py:FUNCTION", help="A model of your own that it may run.")
]
Scenario = Annotated[
    Path | None,
    typer.Option("--scenario", metavar="FILE", help="The run's scenario, whose Python files it may then run."),
]
