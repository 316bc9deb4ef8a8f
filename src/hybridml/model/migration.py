"""Upgrades what earlier versions saved. A model is a tree of nodes, as `storage` describes it."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybridml.model.stages.dynamics import ELAPSED
from hybridml.physics.expressions.text import quote_name
from hybridml.physics.mechanisms.balances import Balances

Node = dict[str, Any]
MAX_REGULAR_GAP_RATIO = 1.5 * 1.1  # in format 2, if 95% of the steps were within 10% of the median
NONE: Node = {"value": None}

# Format 1 named each part by its class.
TAGS = {
    "HybridModel": "model",
    "Hybrid": "pipeline",
    "Inputs": "inputs",
    "Features": "features",
    "Categories": "categories",
    "Mechanism": "no_mechanism",
    "Formula": "formula",
    "Correlation": "built_in",
    "Column": "column",
    "Function": "function",
    "Corrector": "corrector",
    "Blend": "blend",
    "Scaler": "scaler",
    "Residual": "residual",
    "RowNetwork": "row_network",
    "ContextNetwork": "context_network",
    "WindowNetwork": "window_network",
    "GaussianProcess": "gaussian_process",
    "Forest": "forest",
    "Guard": "guard",
    "Domain": "domain",
    "Intervals": "uncertainty",
}
FIELDS = {"graph": "pipeline", "corrector": "coupling", "intervals": "uncertainty"}


def rename_format_1(node: Node) -> Node:
    """The fields that format 2 added keep their defaults, under which no number changes."""
    if "list" in node:
        return {"list": [rename_format_1(item) for item in node["list"]]}
    if "part" not in node:
        return node
    fields = {FIELDS.get(name, name): rename_format_1(x) for name, x in node["fields"].items()}
    if node["part"] == "Intervals":
        fields["signed"] = {"value": False}
    return {"part": TAGS[node["part"]], "fields": fields}


def upgrade_format_2(root: Node, tensors: dict[str, Tensor]) -> Node:
    """Rearrange a static model, a soft sensor or balances into stages. `tensors` may grow."""
    model = root["fields"]
    upgrade = _upgrade_balances if root["part"] == "balance_model" else _upgrade_algebraic
    pipeline, corrects = upgrade(model, tensors)
    options = {
        key: model[key] for key in ("examples", "level", "side", "confidence") if key in model
    }
    if options.get("confidence", NONE) != NONE:  # its tolerance limit assumed this
        options["group_offsets"] = {"value": "normal"}
    hashes = _compute_stream_hashes(root, tensors) if "dynamics" in model else []
    return _create_part(
        "hybrid_model", options, pipeline=pipeline, corrects=corrects, earlier_hashes=hashes
    )


def rename_stream_array(name: str) -> str:
    """The name of an array of a stream state in format 2, as group/stage/key."""
    for pattern, replacement in (
        (r"/(times|values|counters)$", r"/history/\1"),
        (r"/recent[ /]", "/recent 0/"),
        (r"/state/", "/feedback 0/"),
        (r"/waiting/", "/feedback 0/waiting/"),
    ):
        if re.match(rf"\d+{pattern}", name):
            return re.sub(pattern, replacement, name, count=1)
    return name


def _create_part(tag: str, inherited: Node | None = None, /, **fields: Any) -> Node:
    """A field that is not a node yet is a plain value."""
    kinds = {"part", "tensor", "list", "value"}
    nodes = {
        k: x if isinstance(x, dict) and kinds & set(x) else {"value": x} for k, x in fields.items()
    }
    return {"part": tag, "fields": (inherited or {}) | nodes}


def _upgrade_algebraic(model: Node, tensors: dict[str, Tensor]) -> tuple[Node, bool]:
    old = model["pipeline"]["fields"]
    coupling, ratio = old["coupling"], old["ratio"]
    serial = coupling["fields"] if coupling["part"] == "serial" else None
    physics = _create_part(
        "algebraic_physics",
        mechanism=old["mechanism"],
        terms=serial["fitted"] if serial else None,
        ranges=serial["ranges"] if serial else {},
    )
    history = feedback = None
    if dynamics := model.get("dynamics", {}).get("fields"):
        timeline = dynamics["timeline"]["fields"]
        # Weights that were fitted to lags in irregular rows need every step to count as one.
        gap_ratio = timeline["gap"]["value"] / timeline["step"]["value"]
        jitter = {"jitter": gap_ratio} if gap_ratio > MAX_REGULAR_GAP_RATIO else {}
        history = _create_part(
            "history",
            dynamics["history"]["fields"],
            timeline=_create_part("timeline", timeline, **jitter),
            names=dynamics["static_columns"],
            max_factor=dynamics["short_widening"],
        )
        if layer := dynamics["correction"].get("fields"):
            feedback = _create_part(
                "feedback_stage",
                {key: layer[key] for key in ("windows", "by_time", "uncertainty")},
                filter=layer["feedback"],
                column_count=len(history["fields"]["columns"]["value"]),
                ratio=ratio,
                training_keys=layer["trained_on"],
            )
    fallback = old.get("formula_uncertainty", NONE)
    head = _create_part(
        "head",
        {key: model[key] for key in ("sample", "validation") if key in model},
        target=model["target"],
        name=model["target"],
        unit=model.get("target_unit"),
        residual=None if serial else _create_part("residual_correction", coupling=coupling),
        guard=_create_part(
            "guard", old["guard"]["fields"], domain=old["domain"], requires_positive=ratio
        ),
        feedback=feedback,
        interval=_create_part(
            "interval",
            ratio=ratio,
            uncertainty=old["uncertainty"],
            mechanism_uncertainty=fallback,
            mechanism_errors=old.get("formula_errors"),
        ),
    )
    stages = {"history": history, "physics": physics, "heads": {"list": [head]}}
    pipeline = _create_part("pipeline", inputs=model["inputs"], features=old["features"], **stages)
    return pipeline, fallback == NONE


def _upgrade_balances(model: Node, tensors: dict[str, Tensor]) -> tuple[Node, bool]:
    old, inputs = model["pipeline"]["fields"], model["inputs"]["fields"]
    balances = Balances(**{key: node["value"] for key, node in old["mechanism"]["fields"].items()})
    time, duration = balances.time, old["duration"]["value"]
    dated, columns = time not in inputs["numeric"]["value"], balances.required_columns

    def add_tensor(value: Any) -> Node:
        if value is None:
            return NONE
        tensors[name := f"added.{len(tensors)}"] = torch.tensor(value, dtype=torch.float64)
        return {"tensor": name}

    def get_uncertainty(key: str, index: int) -> Node:
        return old[key]["list"][index] if "list" in old[key] else NONE

    heads = []
    for index, (name, target) in enumerate(balances.targets.items()):
        ends = {"low": add_tensor([0]), "high": add_tensor([duration]), "anchors": add_tensor([])}
        low, high = map(add_tensor, old["bounds"]["value"])
        guard = _create_part(
            "guard",
            domain=_create_part("domain", logged=None, radius=0, **ends),
            **{"reach": 0, "fade": None, "low": low, "high": high, "target_index": index},
            **{"checks_domain": False, "persistent": True},
        )
        uncertainties = {
            k: get_uncertainty(k, index) for k in ("uncertainty", "mechanism_uncertainty")
        }
        interval = _create_part("interval", uncertainties, ratio=False, target_index=index)
        unit = inputs["units"]["value"].get(target) or model["target_unit"]
        stages = {"residual": None, "guard": guard, "feedback": None, "interval": interval}
        heads.append(_create_part("head", target=target, name=name, unit=unit, **stages))

    step = duration / 100  # format 2 did not record it; only a stream's expiry of groups reads it
    timeline = _create_part(
        "timeline",
        **{"time": time, "group": model["group"], "dated": dated, "step": step, "gap": step},
        **{"continuous": True, "unit": inputs["units"]["value"].get(time)},
    )
    names = {column: index for index, column in enumerate(columns)}
    windows = [[column, 0, 1] for column in columns]
    elapsed = _create_part(
        "formula", text=quote_name(ELAPSED), bindings={ELAPSED: ELAPSED}, constants={}
    )
    pipeline = _create_part(
        "pipeline",
        inputs=_create_part(
            "inputs",
            inputs,
            numeric=columns + balances.optional_columns,
            optional=balances.optional_columns,
        ),
        features=_create_part(
            "features", numeric_names=[ELAPSED], numeric={"list": [elapsed]}, categorical=[]
        ),
        history=_create_part(
            "history", timeline=timeline, columns=columns, windows=windows, names={"value": names}
        ),
        physics=_create_part(
            "dynamic_physics",
            {key: old[key] for key in ("mechanism", "ranges", "duration")},
            **{"terms": old["fitted"], "examples": model["examples"], "dated": dated},
        ),
        heads={"list": heads},
    )
    return pipeline, old["corrects"]["value"]


def _compute_stream_hashes(root: Node, tensors: dict[str, Tensor]) -> list[str]:
    """How format 2 identified a soft sensor, also without its feedback and with always_correct."""
    windows = root["fields"]["dynamics"]["fields"]["history"]["fields"]["windows"]["value"]
    listed = ", ".join(
        f"Window(column={c!r}, lag={lag}, width={width})" for c, lag, width in windows
    )

    def list_tensors(node: Node, skipped: set[str]) -> Iterator[Tensor]:
        """In the order of `state_dict`: parameters, buffers, and then submodules."""
        if "state" in node:
            yield from (tensors[next(iter(x.values()))] for x in node["state"].values())
        fields = [x for name, x in node.get("fields", {}).items() if name not in skipped]
        for kind in ("parameter", "tensor"):
            yield from (tensors[child[kind]] for child in fields if kind in child)
        for child in [*fields, *node.get("list", [])]:
            yield from list_tensors(child, skipped)

    hashes = []
    for skipped in ("", "correction", "formula_uncertainty", "correction formula_uncertainty"):
        contents = (tensor.numpy().tobytes() for tensor in list_tensors(root, set(skipped.split())))
        hashes.append(hashlib.sha256(f"[{listed}]".encode() + b"".join(contents)).hexdigest())
    return list(dict.fromkeys(hashes))
