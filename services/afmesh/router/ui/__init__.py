"""The pages at /ui and /docs, each in one piece."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple


class Page(NamedTuple):
    html: str
    headers: dict[str, str]  # by which a browser runs nothing else in it, and sends nothing elsewhere


def mesh_page() -> Page:
    scripts = ("dom.js", "banner.js", "topology.js", "rows.js", "timeline.js", "experts.js", "chat.js", "main.js")
    return _assemble("page.html", ("base.css", "page.css"), scripts)


def docs_page() -> Page:
    return _assemble("docs.html", ("base.css", "docs.css"), ("dom.js", "docs.js"))


def _assemble(frame: str, styles: Sequence[str], scripts: Sequence[str]) -> Page:
    html, style, script = _read([frame]), _read(styles), _read(scripts)
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    html = html.replace("<style>", f"<style>{style}").replace(
        '<script type="module">', f'<script type="module">{script}'
    )
    return Page(html, {"Content-Security-Policy": policy})


def _read(names: Sequence[str]) -> str:
    return "\n".join(files(__name__).joinpath(name).read_text("utf-8") for name in names)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
