"""Writes an ONNX file, if onnxruntime agrees with the model's reference outputs."""

import math
from pathlib import Path

import onnx
import onnxruntime
import pandas as pd
from onnx import TensorProto, helper

from hybridml.exporters.description import Input, TensorModel
from hybridml.exporters.onnx.conversion import OPSET, convert_module
from hybridml.files import replace_atomically

LABEL_ENCODER_OPSET = 2
REQUIREMENT = (
    f"It uses opset {OPSET}, and runs on onnxruntime 1.19 or later. If a version before 1.29 "
    "reports a missing kernel, set graph_optimization_level to ORT_ENABLE_BASIC."
)


def export_onnx(model: TensorModel, path: Path) -> str:
    """Write the file, and describe it."""
    names, reference = [item.name for item in model.inputs], model.reference
    proto = convert_module(model.module, model.example_columns, names, model.output_names)
    for item in model.inputs:
        if item.levels:
            _add_label_encoder(proto, item)
    helper.set_model_props(proto, model.metadata)
    proto.doc_string = " ".join(remarks := [*model.remarks, REQUIREMENT])
    content = proto.SerializeToString()

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    for rows in (reference.inputs[:1], reference.inputs):
        outputs = session.run(None, {name: rows[name].to_numpy() for name in names})
        actual = pd.DataFrame(dict(zip(reference.tolerances, outputs, strict=False)))
        difference = reference.compare_outputs(actual)
    with replace_atomically(path) as draft:
        draft.write_bytes(content)
    labels = [item.name + " (text)" * bool(item.levels) for item in model.inputs]
    return "\n".join(
        [
            *remarks,
            f"Inputs, each of shape (rows,): {', '.join(labels)}",
            f"Outputs: {', '.join(model.output_names)}",
            f"On {len(actual)} rows it differs from predict by at most {difference:.1e}.",
        ]
    )


def _add_label_encoder(proto: onnx.ModelProto, category: Input) -> None:
    """Change an input of level indices into one of labels."""
    encoded_name, unseen_code = f" codes of {category.name}", len(category.levels)
    for node in proto.graph.node:
        node.input[:] = [encoded_name if name == category.name else name for name in node.input]
    encoder = helper.make_node(
        "LabelEncoder",
        [category.name],
        [encoded_name],
        domain="ai.onnx.ml",
        keys_strings=list(category.codes),
        values_int64s=[
            unseen_code + 1 if math.isnan(code) else int(code) for code in category.codes.values()
        ],
        default_int64=unseen_code,
    )
    proto.graph.node.insert(0, encoder)
    (graph_input,) = (value for value in proto.graph.input if value.name == category.name)
    graph_input.type.tensor_type.elem_type = TensorProto.STRING
    if all(opset.domain != "ai.onnx.ml" for opset in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", LABEL_ENCODER_OPSET))
