# mypy: allow-untyped-defs
"""Vector operations for kernels, where the compiler would not find them in a plain loop.

A vector is a fixed number of lanes of one dtype. It lives in registers, and LLVM lowers each
operation to whatever the processor has. Operators work lane by lane, wrap like C's, and never fuse
a multiplication with an addition. A number that meets a vector takes its dtype.
"""

import operator
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_INDEX = ir.IntType(32)
#: The names of LLVM's instructions for signed integers, unsigned integers and floats.
_INSTRUCTIONS = {
    (operator.add, operator.iadd): ("add", "add", "fadd"),
    (operator.sub,): ("sub", "sub", "fsub"),
    (operator.mul,): ("mul", "mul", "fmul"),
    (operator.truediv,): ("", "", "fdiv"),
    (operator.and_,): ("and_", "and_", ""),
    (operator.or_,): ("or_", "or_", ""),
    (operator.lshift,): ("shl", "shl", ""),
    (operator.rshift,): ("ashr", "lshr", ""),
}


class Vector(types.Type):  # type: ignore[misc]
    """Numba's type for a vector."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"{dtype}x{lanes}")


_WORD = Vector(types.uint64, 1)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Represents a `Vector` as one of LLVM's."""

    def __init__(self, manager: Any, kind: Vector) -> None:
        lane = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, kind.lanes))


@intrinsic(prefer_literal=True)
def load(typing, array, index, lanes):
    """Reads a constant number of neighbouring elements of a flat array."""
    kind = Vector(array.dtype, lanes.literal_value)

    def generate(context, builder, signature, values):
        return builder.load(_address(context, builder, array, values, kind), align=1)

    return kind(array, types.int64, lanes), generate


@intrinsic
def store(typing, array, index, vector):
    """Writes a vector's bytes to a flat array, from an element on."""

    def generate(context, builder, signature, values):
        builder.store(values[2], _address(context, builder, array, values, vector), align=1)

    return types.void(array, types.int64, vector), generate


@intrinsic
def load_big_endian(typing, array, index):
    """Reads eight bytes as one number, with the first of them highest."""

    def generate(context, builder, signature, values):
        word = builder.load(_address(context, builder, array, values, _WORD), align=1)
        return builder.bswap(builder.extract_element(word, _INDEX(0)))

    return types.uint64(array, types.int64), generate


@intrinsic
def store_big_endian(typing, array, index, number):
    """Writes what `load_big_endian` reads."""

    def generate(context, builder, signature, values):
        word = _as_vector(context, builder, builder.bswap(values[2]), types.uint64, _WORD)
        builder.store(word, _address(context, builder, array, values, _WORD), align=1)

    return types.void(array, types.int64, types.uint64), generate


@intrinsic
def prefetch(typing, array, index):
    """Asks for an element's cache line, and does not wait for it. The index may be any number."""

    def generate(context, builder, signature, values):
        elements = context.make_array(array)(context, builder, values[0])
        address = builder.gep(elements.data, [values[1]])
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INDEX, _INDEX, _INDEX])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(
            function, [address, _INDEX(0), _INDEX(3), _INDEX(1)]
        )  # To read, soon, as data.

    return types.void(array, types.int64), generate


@intrinsic(prefer_literal=True)
def splat(typing, number, lanes):
    """Returns a vector with a number in each lane."""
    kind = Vector(types.unliteral(number), lanes.literal_value)

    def generate(context, builder, signature, values):
        return _as_vector(context, builder, values[0], kind.dtype, kind)

    return kind(kind.dtype, lanes), generate


@intrinsic
def convert(typing, vector, dtype):
    """Casts each lane as C does. Floats convert only to and from signed integers."""
    kind = Vector(dtype.instance_type, vector.lanes)
    if vector.is_float != kind.is_float:
        instruction = "fptosi" if vector.is_float else "sitofp"
    elif kind.dtype.bitwidth < vector.dtype.bitwidth:
        instruction = "fptrunc" if kind.is_float else "trunc"
    else:
        instruction = "fpext" if kind.is_float else "sext" if vector.dtype.signed else "zext"

    def generate(context, builder, signature, values):
        return getattr(builder, instruction)(values[0], context.get_value_type(kind))

    return kind(vector, dtype), generate


@intrinsic
def view(typing, vector, dtype):
    """Returns the same bytes as lanes of another dtype."""
    lane = dtype.instance_type
    kind = Vector(lane, vector.lanes * vector.dtype.bitwidth // lane.bitwidth)

    def generate(context, builder, signature, values):
        return builder.bitcast(values[0], context.get_value_type(kind))

    return kind(vector, dtype), generate


@intrinsic
def clip(typing, vector, low, high):
    """Limits each lane of signed integers to a range."""

    def generate(context, builder, signature, values):
        result = values[0]
        for comparison, limit, kind in ((">", values[1], low), ("<", values[2], high)):
            limits = _as_vector(context, builder, limit, kind, vector)
            result = builder.select(builder.icmp_signed(comparison, result, limits), result, limits)
        return result

    return vector(vector, low, high), generate


@intrinsic
def fused_multiply_add(typing, left, right, addend):
    """Returns `left * right + addend` for single numbers, rounded once."""

    def generate(context, builder, signature, values):
        return builder.fma(*values)

    return addend(addend, addend, addend), generate


def shuffler(places: Iterable[int]) -> Any:
    """Makes a function that picks these lanes from two like vectors, laid end to end."""
    mask = list(places)

    def shuffle(typing, first, second):
        def generate(context, builder, signature, values):
            return builder.shuffle_vector(*values, ir.VectorType(_INDEX, len(mask))(mask))

        return Vector(first.dtype, len(mask))(first, second), generate

    return intrinsic(shuffle)


#: Gives eight pixels of three bytes a fourth, from their bytes 0 to 15 and 8 to 23.
widened = shuffler(3 * x + byte % 3 + 8 * (x > 3) for x in range(8) for byte in range(4))


def _address(context: Any, builder: Any, array_type: Any, values: Any, vector: Vector) -> Any:
    array, index, *_ = values
    elements = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        count = vector.lanes * vector.dtype.bitwidth // array_type.dtype.bitwidth
        for end in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, end, elements.nitems)
    first = builder.gep(elements.data, [index])
    return builder.bitcast(first, context.get_value_type(vector).as_pointer())


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    lane = context.cast(builder, value, kind, vector.dtype)
    undefined = context.get_value_type(vector)(ir.Undefined)
    first = builder.insert_element(undefined, lane, _INDEX(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(_INDEX, vector.lanes)(None))


def _define(function: Any, instructions: tuple[str, ...]) -> None:
    def result_type(left, right):
        fits = isinstance(left, Vector) and (right == left or isinstance(right, types.Number))
        return left if fits else None

    def generate(context, builder, signature, values):
        vector, other = signature.args
        name = instructions[2 if vector.is_float else 0 if vector.dtype.signed else 1]
        right = _as_vector(context, builder, values[1], other, vector)
        return getattr(builder, name)(values[0], right)

    type_callable(function)(lambda context: result_type)
    lower_builtin(function, Vector, types.Any)(generate)


for _functions, _names in _INSTRUCTIONS.items():
    for _function in _functions:
        _define(_function, _names)
