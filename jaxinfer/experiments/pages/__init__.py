"""Renders pages that are one file each and load nothing.

Model output stays text: Jinja escapes every value, the one script never parses text as HTML, and
the page's content security policy lets no other script run.
"""

import base64
import hashlib
from collections.abc import Iterator
from importlib import resources
from typing import Any

import jinja2

from jaxinfer.experiments import formatting


def render(template: str, **values: Any) -> Iterator[str]:
    """Yields the page piece by piece, so that a long listing is never whole in memory."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "estimate": formatting.estimate,
        "figures": formatting.figures,
        "number": formatting.number,
        "percent": formatting.percent,
        "shortened": formatting.shortened,
    }
    script = resources.files(__name__).joinpath("listing.js").read_text("utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return pages.get_template(template).generate(values, script=script, script_hash=script_hash)
