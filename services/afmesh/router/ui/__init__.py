"""The page at /ui, in one piece."""

import base64
import hashlib
from importlib.resources import files

_SCRIPTS = ("dom.js", "topology.js", "timeline.js", "experts.js", "chat.js", "main.js")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def page() -> tuple[str, dict[str, str]]:
    """The page, and the headers by which a browser runs nothing else in it and sends nothing elsewhere."""
    html, style, *scripts = (
        files(__name__).joinpath(n).read_text("utf-8") for n in ("page.html", "page.css", *_SCRIPTS)
    )
    script = "\n".join(scripts)
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    html = html.replace("<style>", f"<style>{style}").replace(
        '<script type="module">', f'<script type="module">{script}'
    )
    return html, {"Content-Security-Policy": policy}
