"""The report's calculator: the saved model as JavaScript, and its input fields."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

from markupsafe import Markup


def build_calculator(model: Any) -> dict[str, Any] | None:
    """None for a model that has no exact form as formulas."""
    from hybridml.exporters.deployed import build_export_model
    from hybridml.exporters.languages.c import JavaScript
    from hybridml.graph.nodes import UnprintableError

    if model.pipeline.history is not None or len(model.pipeline.heads) > 1:
        return None
    try:
        exported = build_export_model(model)
    except UnprintableError:
        return None
    return {
        "inputs": [
            {"label": x.label, "levels": list(x.levels), "start": x.default}
            | dict(zip(("low", "high"), x.limits or (0, 0), strict=True))
            for x in exported.inputs
        ],
        "results": list(exported.results),
        "script": JavaScript().format_function(exported.results),
        "notices": list(exported.notices),
    }


def build_page_script(calculator: dict[str, Any]) -> dict[str, str]:
    """The script's text, and its hash for the page's Content-Security-Policy."""
    form = (files(__package__) / "templates" / "calculator.js").read_text(encoding="utf-8")
    text = f"{calculator['script']}\n{form}".replace("</", "<\\/")
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return {"text": Markup(text), "hash": Markup(f"sha256-{digest}")}
