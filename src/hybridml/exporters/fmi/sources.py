"""The C source and the modelDescription.xml of a unit."""

import hashlib
import math
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from hybridml import __version__
from hybridml.exporters.description import ExportModel, Input, escape_unprintable
from hybridml.exporters.languages import c_sensor
from hybridml.exporters.languages.c import C, format_block_comment
from hybridml.model.hybrid_model import resolve_output_names
from hybridml.tables.units import compute_conversion

MEASUREMENT_INPUTS = ("measurement", "sample_time", "known_at")
PREAMBLE = """\
#if !defined FMI2_OVERRIDE_FUNCTION_PREFIX && !defined FMI2_FUNCTION_PREFIX
#define FMI2_FUNCTION_PREFIX {}_
#endif
#if defined __GNUC__
#pragma GCC diagnostic ignored "-Wunused-parameter"
#endif

#include <limits.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>"""


def get_identifier(model: ExportModel) -> str:
    return model.prefix or "hybridml_model"


def compute_guid(model: ExportModel) -> str:
    parameters = [model.sensor.model_hash] if model.sensor else []
    content = repr([*model.format_header(0), get_identifier(model), parameters])
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def list_inputs(model: ExportModel) -> list[Input]:
    """The model's inputs, and then the arguments of each target's measurement."""
    prefixes = model.sensor.targets.values() if model.sensor and model.sensor.measurement else []
    names = [prefix + name for prefix in prefixes for name in MEASUREMENT_INPUTS]
    resolved = resolve_output_names(model.input_names, names).values()
    return [*model.inputs, *(Input(name, default=math.nan) for name in resolved)]


def get_time(model: ExportModel) -> Input | None:
    """The independent variable of a model with state."""
    if model.sensor:
        timeline = model.sensor.timeline
        name = timeline.time or "row"
        name = resolve_output_names([x.name for x in list_inputs(model)], [name])[name]
        return Input(name, timeline.unit if timeline.kind == "number" else "s")
    return None


def get_output_references(model: ExportModel) -> range:
    first = len(list_inputs(model)) + 1
    return range(first, first + len(model.results))


def format_source(model: ExportModel) -> str:
    inputs, identifier, printer = list_inputs(model), get_identifier(model), C()
    macros: dict[str, object] = {"INPUTS": len(inputs), "TIME": len(inputs)}
    macros |= {"OUTPUTS": len(model.results), "MODEL_GUID": f'"{compute_guid(model)}"'}
    if model.sensor:
        macros |= {"SENSOR(name)": f"{identifier}_##name", "MEASUREMENT": len(model.inputs)}
        macros["IS_CONTINUOUS"] = int(model.sensor.timeline.continuous)
    parts = [
        format_block_comment(model.format_header(0)),
        PREAMBLE.format(identifier),
        c_sensor.format_source(model, identifier)
        if model.sensor
        else printer.format_functions({"static void compute_results(": model.results}),
        *(f"#define {name} {value}" for name, value in macros.items()),
        printer.format_table("default_inputs", np.array([x.default for x in inputs] or [0])),
        "\n" + (files(__package__) / "fmi2.c.txt").read_text(encoding="utf-8"),
    ]
    return "\n".join(parts)


def format_description(model: ExportModel) -> bytes:
    identifier, sensor, time = get_identifier(model), model.sensor, get_time(model)
    root = Element(
        "fmiModelDescription",
        fmiVersion="2.0",
        modelName=identifier,
        guid=compute_guid(model),
        description="\n".join(map(escape_unprintable, model.format_header(0))),
        generationTool=f"hybridml {__version__}",
    )
    simulation = SubElement(
        root,
        "CoSimulation",
        modelIdentifier=identifier,
        canHandleVariableCommunicationStepSize="true",
        canGetAndSetFMUstate="true",
        canSerializeFMUstate="true",
        canNotUseMemoryManagementFunctions="true",
    )
    SubElement(SubElement(simulation, "SourceFiles"), "File", name=f"{identifier}.c")
    variables = _declare_variables(model)
    if units := sorted({unit for variable in variables if (unit := variable[0].get("unit"))}):
        definitions = SubElement(root, "UnitDefinitions")
        for unit in units:
            definition = SubElement(definitions, "Unit", name=unit)
            if time and unit == time.unit and (affine := compute_conversion(unit, "s")):
                SubElement(definition, "BaseUnit", s="1", factor=repr(float(affine[0])))
    SubElement(SubElement(root, "LogCategories"), "Category", name="logStatusError")
    start, duration = (sensor.span or (0, 100 * sensor.timeline.step)) if sensor else (0, 1)
    experiment = SubElement(
        root,
        "DefaultExperiment",
        startTime=repr(float(start)),
        stopTime=repr(float(start + duration)),
    )
    if sensor and not sensor.timeline.continuous:
        experiment.attrib["stepSize"] = repr(float(sensor.timeline.step))
    SubElement(root, "ModelVariables").extend(variables)
    structure = SubElement(root, "ModelStructure")
    indices = [i for i, x in enumerate(variables, 1) if x.get("causality") == "output"]
    for tag in ("Outputs", "InitialUnknowns"):
        SubElement(structure, tag).extend(Element("Unknown", index=str(i)) for i in indices)
    indent(root)
    return tostring(root, encoding="UTF-8", xml_declaration=True)


def _declare_variables(model: ExportModel) -> list[Element]:
    variables, sensor = [], model.sensor
    has_rows = sensor is not None and not sensor.timeline.continuous

    def declare_variable(
        name: str, reference: int, causality: str, kind: str, text: str = "", **details: object
    ) -> None:
        is_discrete = kind != "Real" or (has_rows and causality != "independent")
        variability = "discrete" if is_discrete else "continuous"
        variable = Element(
            "ScalarVariable",
            name=escape_unprintable(name),
            valueReference=str(reference),
            description=escape_unprintable(text),
            causality=causality,
            variability="fixed" if causality == "parameter" else variability,
        )
        attributes = {k: escape_unprintable(str(x)) for k, x in details.items() if x is not None}
        SubElement(variable, kind, attributes)
        variables.append(variable)

    for index, item in enumerate(list_inputs(model)):
        causality = "parameter" if item.is_parameter else "input"
        kind, start = ("Integer", int(item.default)) if item.levels else ("Real", item.default)
        text = "NaN" if math.isnan(start) else str(start)
        declare_variable(
            item.name, index, causality, kind, item.describe(True), unit=item.unit, start=text
        )
    taken = [item.name for item in (*list_inputs(model), get_time(model)) if item]
    names = resolve_output_names(taken, [model.aliases.get(x, x) for x in model.results]).values()
    codes = [f"{prefix}note_code" for prefix in sensor.targets.values()] if sensor else []
    for reference, result, name in zip(
        get_output_references(model), model.results, names, strict=True
    ):
        is_boolean = model.results[result].is_boolean or result == "in_domain"
        kind = "Boolean" if is_boolean else "Integer" if result in codes else "Real"
        declare_variable(name, reference, "output", kind, unit=model.result_units.get(result))
    if time := get_time(model):  # without this variable, a host takes the time to be in seconds
        text = f"The time, in the unit of the column '{time.name}'" * (time.unit is None)
        declare_variable(
            time.name, len(list_inputs(model)), "independent", "Real", text, unit=time.unit
        )
    return variables
