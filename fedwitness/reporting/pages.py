"""Fills a template, with its styles, script and plots inside it. Every value is escaped."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ..runs.folder import replacing
from ..version import __version__
from .plots import Plot

_PARTS = Path(__file__).with_name("page")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_PARTS), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
for _name in _TEMPLATES.list_templates(["html"]):  # Compiled now, so that the runs of a sweep share them.
    _TEMPLATES.get_template(_name)
_STYLE = "".join(path.read_text(encoding="utf-8") for path in sorted(_PARTS.glob("*.css")))


def data_address(plot: Plot) -> str:
    """Return an address that holds the plot itself, as SVG."""
    return f"data:image/svg+xml;base64,{base64.b64encode(plot.render('svg')).decode()}"


def render_parts(template: str, **values: Any) -> dict[str, str]:
    """Return the HTML of each block of a template, by the block's name."""
    parts = _TEMPLATES.get_template(template)
    context = parts.new_context(values | {"macros": _TEMPLATES.get_template("macros.html").module})
    return {name: Markup("".join(block(context)).strip()) for name, block in parts.blocks.items()}


def content_policy(scripts: Sequence[str], is_live: bool) -> str:
    """Return the policy under which only the page's own script and style apply. A live page may ask its server."""
    style, script = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for text in (_STYLE, _script(scripts, is_live))
    )
    sources = "img-src data: 'self'; connect-src 'self'" if is_live else "img-src data:"
    own = f"style-src 'sha256-{style}'; script-src 'sha256-{script}'"
    return f"default-src 'none'; {sources}; {own}; base-uri 'none'; form-action 'none'"


def render_page(
    template: str, scripts: Sequence[str], plots: Sequence[Plot], *, is_live: bool = False, **values: Any
) -> Iterator[str]:
    """Yield a whole page, piece by piece."""
    return _TEMPLATES.get_template(template).generate(
        style=_STYLE,
        script=_script(scripts, is_live),
        policy=content_policy(scripts, is_live),
        plots=[(plot, data_address(plot)) for plot in plots],
        version=__version__,
        is_live=is_live,
        **values,
    )


def write_page(path: Path, template: str, scripts: Sequence[str], plots: Sequence[Plot], **values: Any) -> Path:
    """Write a page as one file that loads nothing."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(render_page(template, scripts, plots, **values))
    return path


def _script(scripts: Sequence[str], is_live: bool) -> str:
    names = ("dom.js", "plots.js", *["live.js"] * is_live, *scripts)
    return "\n".join((_PARTS / name).read_text(encoding="utf-8") for name in names)
