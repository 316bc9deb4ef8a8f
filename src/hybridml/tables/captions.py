"""A column's name as a reader should see it."""

from hybridml.tables.headers import split_unit


def append_unit(name: str, unit: str | None) -> str:
    """The name and its unit, unless the name already has one.

    Examples
    --------
    >>> append_unit("flow", "kg/s"), append_unit("T [°C]", "°C"), append_unit("Re", None)
    ('flow (kg/s)', 'T [°C]', 'Re')
    """
    return name if not unit or split_unit(name)[1] else f"{name} ({unit})"
