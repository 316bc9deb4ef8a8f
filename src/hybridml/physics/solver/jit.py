"""Extensions of numba that shorten the compilation of the solver and of its callers.

numba generates machine code for every function together with all of its callees, so the cost
grows with the depth of the call tree: `inner` leaves that to the entry point. It also passes a
tuple of arrays as hundreds of scalars: `get_reference` replaces them by one pointer.
`call_address` calls a compiled entry point without linking it.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    register_jitable,
    register_model,
)

from hybridml.kernels.jit import OPTIONS, Kernel


class _LinkOnlyLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        """The entry point's module is optimized after linking."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _LinkOnlyCompiler(Compiler):
    def compile_extra(self, func: Kernel) -> Any:
        context = self.state.targetctx
        self.state.library = _LinkOnlyLibrary(context.codegen(), func.__qualname__)
        self.state.flags.no_compile = True
        result = super().compile_extra(func)
        # Callers look the function up by its entry point: any unique built-in, never called.
        entry_point = object().__sizeof__
        context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


INNER_OPTIONS = {"no_cpython_wrapper": True, "pipeline_class": _LinkOnlyCompiler, **OPTIONS}


def inner(function: Kernel) -> Kernel:
    """For a function that only compiled code calls."""
    jit: Kernel = numba.njit
    return jit(function, **INNER_OPTIONS)


def register_inner(function: Kernel) -> None:
    """As `inner`, but the function stays plain Python for other callers."""
    register_jitable(**INNER_OPTIONS)(function)


class _TupleReference(types.Type):
    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"reference({target})")


@register_model(_TupleReference)
class _TupleReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: _TupleReference) -> None:
        pointer = manager.lookup(reference.target).get_value_type().as_pointer()
        super().__init__(manager, reference, pointer)


@infer_getattr
class _TupleReferenceFields(AttributeTemplate):
    key = _TupleReference

    def generic_resolve(self, reference: _TupleReference, field: str) -> Any:  # type: ignore[override]
        member = reference.target[reference.target.fields.index(field)]
        return _TupleReference(member) if isinstance(member, types.BaseNamedTuple) else member


@lower_getattr_generic(_TupleReference)
def _load_field(_context: Any, builder: Any, reference: Any, pointer: Any, field: str) -> Any:
    index = reference.target.fields.index(field)
    address = cgutils.gep_inbounds(builder, pointer, 0, index)
    is_nested = isinstance(reference.target[index], types.BaseNamedTuple)
    return address if is_nested else builder.load(address)


_intrinsic: Callable[[Kernel], Kernel] = intrinsic


@_intrinsic
def get_reference(_context: Any, named_tuple: Any) -> Any:
    """A pointer to a copy of a named tuple on the caller's stack, with the same fields.

    A field that is a named tuple is a reference too. References cannot be unpacked.
    """

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once_value(builder, arguments[0])

    return _TupleReference(named_tuple)(named_tuple), generate_code


def get_address(entry_point: Any, arguments: tuple[Any, ...]) -> int:
    """That of the machine code of `entry_point` for the types of `arguments`."""
    argument_types = tuple(map(numba.typeof, arguments))
    entry_point.compile(argument_types)
    result = entry_point.overloads[argument_types]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


@_intrinsic
def call_address(_context: Any, address: Any, arguments: Any) -> Any:
    """Call a result of `get_address`, which must return None and raise nothing, with a tuple."""

    def generate_code(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        convention, signature = context.call_conv, (types.none, tuple(arguments))
        function = builder.inttoptr(
            values[0], convention.get_function_type(*signature).as_pointer()
        )
        convention.call_function(
            builder, function, *signature, cgutils.unpack_tuple(builder, values[1])
        )
        return context.get_dummy_value()

    return types.none(address, arguments), generate_code
