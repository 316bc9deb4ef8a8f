"""A numba type for one SIMD register of float32, with its arithmetic.

Auto-vectorisation keeps no tile of a matrix product in registers, and spends most of a short loop
on its remainder. This type makes register use explicit, and LLVM maps it to the instructions of any
processor. No function here checks bounds.
"""

import operator
from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import config, extending, types
from numba.extending import lower_builtin, models, register_model, type_callable

from hybridml.kernels.jit import cgutils

_FEATURES = getattr(config, "CPU_FEATURES", None) or binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)

Vector = Any  # in annotations
intrinsic: Callable[..., Any] = extending.intrinsic  # callers omit its first argument


class _VectorType(types.Type):
    pass


_vector = _VectorType("Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _build_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def _lower_vector_function(build: Callable[..., Any]) -> Callable[..., Any]:
    """A code generator for `build(builder, *vectors)`, which broadcasts scalar arguments."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def as_vector(value: Any, kind: Any) -> Any:
            if kind == _vector:
                return value
            number = context.cast(builder, value, kind, types.float32)
            first = builder.insert_element(_FLOATS(None), number, cgutils.int32_t(0))
            return _build_shuffle(builder, first, first, [0] * LANES)

        return build(builder, *map(as_vector, arguments, signature.args))

    return generate


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: _vector if _vector in (a, b) else None)
    # A product and a sum may fuse, but nothing is reordered, and a NaN stays a NaN.
    generate = _lower_vector_function(
        lambda builder, a, b: getattr(builder, instruction)(a, b, "", ["contract"])
    )
    for kinds in list(product((_VectorType, types.Number), repeat=2))[:-1]:
        lower_builtin(function, *kinds)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


@intrinsic
def broadcast(_typing: Any, number: Any) -> Any:
    return _vector(number), _lower_vector_function(lambda _, vector: vector)


@intrinsic
def where_greater(_typing: Any, a: Any, b: Any, if_greater: Any, if_not_greater: Any) -> Any:
    """`if_greater` in the lanes where a > b, and `if_not_greater` in the rest."""
    select = _lower_vector_function(
        lambda ir_builder, a, b, *values: ir_builder.select(
            ir_builder.fcmp_ordered(">", a, b), *values
        )
    )
    return _vector(a, b, if_greater, if_not_greater), select


def _lower_llvm_function(name: str) -> Callable[..., Any]:
    def build(builder: Any, vector: Any) -> Any:
        kind, symbol = ir.FunctionType(_FLOATS, [_FLOATS]), f"llvm.{name}.v{LANES}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), [vector])

    return _lower_vector_function(build)


@intrinsic
def sqrt(_typing: Any, vector: Any) -> Any:
    return _vector(vector), _lower_llvm_function("sqrt")


@intrinsic
def absolute(_typing: Any, vector: Any) -> Any:
    return _vector(vector), _lower_llvm_function("fabs")


@intrinsic
def shift_to_exponent(_typing: Any, vector: Any) -> Any:
    """The floats whose exponent fields are the lowest bits of these."""

    def build(builder: Any, vector: Any) -> Any:
        shifted = builder.shl(builder.bitcast(vector, _INTEGERS), _INTEGERS([23] * LANES))
        return builder.bitcast(shifted, _FLOATS)

    return _vector(vector), _lower_vector_function(build)


def _build_halving_sums(builder: Any, vector: Any, length: int) -> Any:
    """Add the two halves of `vector` until `length` lanes remain."""
    while (half := vector.type.count // 2) >= length:
        low, high = (list(range(start, start + half)) for start in (0, half))
        vector = builder.fadd(*(_build_shuffle(builder, vector, vector, x) for x in (low, high)))
    return vector


def _build_pair_sums(builder: Any, first: Any, second: Any) -> Any:
    """In each block of 4 lanes: first's two pair sums, then second's. No lane leaves its block."""
    even = [block + lane for block in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
    odd = [lane + 1 for lane in even]
    return builder.fadd(*(_build_shuffle(builder, first, second, x) for x in (even, odd)))


@intrinsic
def sum_lanes(_typing: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def build(builder: Any, vector: Any) -> Any:
        return builder.extract_element(_build_halving_sums(builder, vector, 1), cgutils.int32_t(0))

    return types.float32(vector), _lower_vector_function(build)


@intrinsic
def add_lane_sums(_typing: Any, matrix: Any, _row: Any, _column: Any, vectors: Any) -> Any:
    """matrix[row, column + i] += `sum_lanes(vectors[i])`, for i below 4 and within the matrix."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        array, row, column, packed = arguments
        a, b, c, d = cgutils.unpack_tuple(builder, packed)
        pairs = _build_pair_sums(builder, a, b), _build_pair_sums(builder, c, d)
        sums = _build_halving_sums(builder, _build_pair_sums(builder, *pairs), 4)

        def accumulate(offset: Any, value: Any) -> None:
            index = row, builder.add(column, offset)
            address = _build_address(context, builder, matrix, array, *index)
            address = builder.bitcast(address, value.type.as_pointer())
            builder.store(builder.fadd(builder.load(address, align=4), value), address, align=4)

        shape = context.make_array(matrix)(context, builder, array).shape
        count = builder.sub(builder.extract_value(shape, 1), column)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(4))) as (whole, partial):
            with whole:
                accumulate(count.type(0), sums)
            with partial:
                for lane in map(count.type, range(3)):
                    with builder.if_then(builder.icmp_signed("<", lane, count)):
                        accumulate(lane, builder.extract_element(sums, lane))

    return types.void(matrix, types.intp, types.intp, vectors), generate


def _build_address(context: Any, builder: Any, kind: Any, array: Any, *index: Any) -> Any:
    array = context.make_array(kind)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, kind, array, index)
    return builder.bitcast(pointer, _FLOATS.as_pointer())


@intrinsic
def load(_typing: Any, matrix: Any, _row: Any, _column: Any) -> Any:
    """matrix[row, column : column + LANES]."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(_build_address(context, builder, matrix, *arguments), align=4)

    return _vector(matrix, types.intp, types.intp), generate


@intrinsic
def store(_typing: Any, matrix: Any, _row: Any, _column: Any, vector: Any) -> Any:
    """matrix[row, column : column + LANES] = vector."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[3], _build_address(context, builder, matrix, *arguments[:3]), align=4
        )

    return types.void(matrix, types.intp, types.intp, vector), generate


@intrinsic
def prefetch(_typing: Any, matrix: Any, _row: Any, _column: Any) -> Any:
    """Prefetch matrix[row, column] into the cache."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address = builder.bitcast(
            _build_address(context, builder, matrix, *arguments), cgutils.voidptr_t
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # to read, soon, data

    return types.void(matrix, types.intp, types.intp), generate


@intrinsic
def transpose_tile(_typing: Any, source: Any, target: Any, _row: Any, _column: Any) -> Any:
    """target[column + j, row + i] = source[row + i, column + j], for i and j below LANES.

    Past its end, the source's last row is read again. The target's rows past its end are dropped.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        def build_addresses(kind: Any, array: Any, first: Any, column: Any) -> Any:
            shape = context.make_array(kind)(context, builder, array).shape
            last = builder.sub(builder.extract_value(shape, 0), first.type(1))
            for lane in range(LANES):
                row = builder.add(first, first.type(lane))
                row = builder.select(builder.icmp_signed("<", row, last), row, last)
                yield _build_address(context, builder, kind, array, row, column)

        (source_array, target_array, row, column), half = arguments, LANES // 2
        tile = [
            builder.load(address, align=4)
            for address in build_addresses(source, source_array, row, column)
        ]
        zipped = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
        for _ in range(half.bit_length()):  # log₂(LANES) perfect shuffles make a transposition
            tile = [
                _build_shuffle(builder, tile[i], tile[i + half], [lane + start for lane in zipped])
                for i in range(half)
                for start in (0, half)
            ]
        # Last to first, so that the last row overwrites the clamped stores.
        for vector, address in list(
            zip(tile, build_addresses(target, target_array, column, row), strict=True)
        )[::-1]:
            builder.store(vector, address, align=4)

    return types.void(source, target, types.intp, types.intp), generate
