"""The saved form of a model: a JSON tree of parts, and their tensors in safetensors.

Loading builds only this package's own classes. It never imports or runs what a file names.
"""

import dataclasses
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from hybridml.errors import InputError
from hybridml.files import read_json, replace_atomically, write_json
from hybridml.model.migration import rename_format_1, upgrade_format_2
from hybridml.networks.blueprint import Architecture, NetworkSpec
from hybridml.networks.members import Members
from hybridml.networks.migration import get_saved_state
from hybridml.parts import Part, import_parts

FORMAT_VERSION = 3
DESCRIPTION_FILE, TENSORS_FILE = "model.json", "tensors.safetensors"


def save_parts(root: Part, directory: Path) -> None:
    _check_holds_no_other_files(directory)
    tensors: dict[str, Tensor] = {}
    tree = _pack(root, "model", tensors)
    blob = safetensors.torch.save(tensors)
    with replace_atomically(directory / TENSORS_FILE) as temporary_path:
        temporary_path.write_bytes(blob)
    header = {"format_version": FORMAT_VERSION, "sha256": _compute_checksum(tree, blob)}
    write_json(directory / DESCRIPTION_FILE, header | {"model": tree})


def load_parts(directory: Path, network: Architecture | None) -> Any:
    if not (directory / DESCRIPTION_FILE).exists() and not (directory / TENSORS_FILE).exists():
        raise InputError(f"there is no saved model in {directory}; name a single job's directory")
    for package in ("hybridml.physics.mechanisms", "hybridml.model"):
        import_parts(package)
    try:
        saved = read_json(directory / DESCRIPTION_FILE)
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory} has format version {saved['format_version']}, and this hybridml "
                f"reads up to version {FORMAT_VERSION}; upgrade hybridml"
            )
        blob = (directory / TENSORS_FILE).read_bytes()
        if saved["sha256"] != _compute_checksum(saved["model"], blob):
            raise ValueError("its checksum does not match")
        tree, tensors = saved["model"], safetensors.torch.load(blob)
        tree = rename_format_1(tree) if saved["format_version"] < 2 else tree
        tree = upgrade_format_2(tree, tensors) if saved["format_version"] < 3 else tree
        with torch.random.fork_rng(devices=[]):  # building a network draws its first weights
            return _unpack(tree, tensors, network)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"the model in {directory} is damaged or incomplete: {error}") from None


def _check_holds_no_other_files(directory: Path) -> None:
    """Other libraries call their models model.json too."""
    existing = [name for name in (DESCRIPTION_FILE, TENSORS_FILE) if (directory / name).exists()]
    with suppress(OSError, ValueError, TypeError):
        if {"format_version", "sha256"} <= set(read_json(directory / DESCRIPTION_FILE)):
            return
    if existing:
        raise InputError(
            f"{directory} already holds a '{existing[0]}' that is not a hybridml model; "
            f"choose another directory"
        )


def _compute_checksum(tree: Any, blob: bytes) -> str:
    return hashlib.sha256(json.dumps(tree).encode() + blob).hexdigest()


def _pack(value: Any, path: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    def pack_each(items: dict[str, Any]) -> dict[str, Any]:
        return {name: _pack(item, f"{path}.{name}", tensors) for name, item in items.items()}

    if isinstance(value, Tensor):
        tensors[path] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"parameter" if isinstance(value, nn.Parameter) else "tensor": path}
    if isinstance(value, Part):
        if value.tag is None:
            raise TypeError(f"{type(value).__name__} needs a tag to be saved")
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"part": value.tag, "fields": pack_each(fields)}
    if isinstance(value, Members):
        return {
            "network": dataclasses.asdict(value.blueprint),
            "state": pack_each(get_saved_state(value)),
        }
    if isinstance(value, nn.ModuleList):
        return {"list": [_pack(item, f"{path}.{i}", tensors) for i, item in enumerate(value)]}
    return {"value": value}


def _unpack(
    node: dict[str, Any], tensors: dict[str, Tensor], custom_network: Architecture | None
) -> Any:
    def unpack_each(items: dict[str, Any]) -> dict[str, Any]:
        return {name: _unpack(item, tensors, custom_network) for name, item in items.items()}

    match node:
        case {"tensor": path}:
            return tensors[path]
        case {"parameter": path}:
            return nn.Parameter(tensors[path], requires_grad=False)
        case {"part": kind, "fields": fields}:
            return Part.by_tag[kind](**unpack_each(fields))
        case {"network": blueprint, "state": state}:
            network = NetworkSpec(**blueprint).build(custom_network)
            network.load_state_dict(unpack_each(state))
            return network.eval().requires_grad_(False)
        case {"list": items}:
            return [_unpack(item, tensors, custom_network) for item in items]
    return node["value"]
