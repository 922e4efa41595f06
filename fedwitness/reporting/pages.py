"""Fills a template, with its styles, script and plots inside it. Every value is escaped."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from ..runs.folder import replacing
from ..version import __version__
from .plots import Plot

_PARTS = Path(__file__).with_name("page")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_PARTS), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
for _name in _TEMPLATES.list_templates(["html"]):  # Compiled now, so that the runs of a sweep share them.
    _TEMPLATES.get_template(_name)


def embedded(plots: Sequence[Plot]) -> list[tuple[Plot, str]]:
    """Pair each plot with its SVG in base64, as a template's `figures_of` takes them."""
    return [(plot, base64.b64encode(plot.render("svg")).decode()) for plot in plots]


def write_page(path: Path, template: str, scripts: Sequence[str], plots: Sequence[Plot], **values: Any) -> Path:
    script = "\n".join((_PARTS / name).read_text(encoding="utf-8") for name in ("plots.js", *scripts))
    parts = _TEMPLATES.get_template(template).generate(
        style=(_PARTS / "style.css").read_text(encoding="utf-8"),
        script=script,
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        plots=embedded(plots),
        version=__version__,
        **values,
    )
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(parts)
    return path


def export_plots(plots: Sequence[Plot], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for plot in plots:
        for kind in "svg", "png":
            (folder / f"{plot.name}.{kind}").write_bytes(plot.render(kind))
