"""The base of every module in a saved model."""

import pkgutil
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar, Self, dataclass_transform

from torch import Tensor, nn


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class Part(nn.Module):
    """A module declared like a dataclass, whose fields are its whole state.

    A field holds a tensor, a module, a list of modules or plain JSON. That lets `model.storage`
    save any part, and rebuild it without running code that the file names.

    A class that is saved declares a tag, as in `class Guard(Part, tag="guard")`. The tag and the
    field names are the saved format, so the class itself may be renamed or moved. A field that is
    added later needs a default, which older files then get.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    tag: ClassVar[str | None] = None
    by_tag: ClassVar[dict[str, type["Part"]]] = {}

    def __init_subclass__(cls, tag: str | None = None) -> None:
        dataclass(cls, eq=False, repr=False)
        for name in set(cls.__match_args__) & set(vars(cls)):  # type: ignore[attr-defined]
            delattr(cls, name)  # a default on the class would hide a buffer or a submodule
        cls.tag = tag
        if tag is not None and Part.by_tag.setdefault(tag, cls) is not cls:
            raise TypeError(f"the tag '{tag}' already belongs to {Part.by_tag[tag].__name__}")

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Self:
        part = super().__new__(cls)
        nn.Module.__init__(part)  # the generated __init__ only assigns the fields
        return part

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            vars(self).pop(name, None)  # the field may have been None so far
            self.register_buffer(name, value)
        elif isinstance(value, list) and value and isinstance(value[0], nn.Module):
            super().__setattr__(name, nn.ModuleList(value))
        else:
            super().__setattr__(name, value)


def import_parts(package: str) -> list[type[Part]]:
    """Import the modules under `package`, and return every `Part` class.

    A module named compiled* would load numba and defines no part, so it is skipped.
    """
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        if not module.name.rpartition(".")[2].startswith("compiled"):
            import_module(module.name)
    return list(Part.by_tag.values())
