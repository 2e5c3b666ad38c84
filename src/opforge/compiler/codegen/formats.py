"""IR that converts between what a rule computes with and what a tensor stores.

Integer operations do the work wherever the processor may lack an instruction, because LLVM would
call a helper library that a JIT does not have, and abort. They round as torch does: to nearest, ties
to even, subnormals kept, NaN still NaN.
"""

from __future__ import annotations

import functools
import struct
from array import array
from typing import NamedTuple

import torch

from opforge.compiler.codegen.ir import Function, Register, constant, constants, element_of, vector, width_of
from opforge.compiler.language.layouts import Packed

STORAGE_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "i16",
    torch.float16: "i16",
    torch.int32: "i32",
    torch.bool: "i8",
}


class Machine(NamedTuple):
    """What the processor has instructions for."""

    half: bool
    fused_multiply_add: bool = False
    bfloat16_and_nan_max: bool = False
    widest_unit: int = 8
    """How many bits of packed integers to handle as one."""
    pointer: str = "ptr"
    """The type of a tensor's address."""
    prefetch_bytes: int = 0
    can_assert: bool = False
    reads_halves_as_words: bool = False
    """For a code generator that would cut a load of 16-bit values into short ones."""


def real_constant(type: str, value: float) -> Register:
    if element_of(type) == "float":
        value = array("f", [value])[0]
    return constant(type, "0x" + struct.pack(">d", value).hex())


def decode(f: Function, stored: Register, dtype: torch.dtype, machine: Machine) -> Register:
    if dtype == torch.bfloat16:
        return f.cast("bitcast", f.op("shl", f.cast("zext", stored, "i32"), 16), "float")
    if dtype == torch.float16 and machine.half:
        return f.cast("fpext", f.cast("bitcast", stored, "half"), "float")
    if dtype == torch.float16:
        return _decode_half(f, f.cast("zext", stored, "i32"))
    return f.op("icmp ne", stored, 0) if dtype == torch.bool else stored


def encode(f: Function, value: Register, dtype: torch.dtype, machine: Machine) -> Register:
    if dtype == torch.bfloat16 and machine.bfloat16_and_nan_max:
        return f.cast("bitcast", f.cast("fptrunc", value, "bfloat"), "i16")
    if dtype == torch.bfloat16:
        return upper_half(f, nearest_bfloat16(f, value))
    if dtype == torch.float16 and machine.half:
        return f.cast("bitcast", f.cast("fptrunc", value, "half"), "i16")
    if dtype == torch.float16:
        return f.cast("trunc", _encode_half(f, value), "i16")
    return f.cast("zext", value, "i8") if dtype == torch.bool else value


def nearest_bfloat16(f: Function, value: Register) -> Register:
    """Bits whose upper half is the rounded value."""
    odd = f.op("and", f.op("lshr", f.cast("bitcast", value, "i32"), 16), 1)
    return carry_into_bfloat16(f, value, f.op("add", odd, 0x7FFF))


def carry_into_bfloat16(f: Function, value: Register, increment: Register) -> Register:
    """Add up to 0xFFFF to the value's bits; the upper half of the sum is the rounded value."""
    bits = f.op("add", f.cast("bitcast", value, "i32"), increment)
    return f.select(f.op("fcmp uno", value, value), constant(bits.type, 0x7FC00000), bits)


def upper_half(f: Function, bits: Register) -> Register:
    return f.cast("trunc", f.op("lshr", bits, 16), "i16")


def decode_pairs(f: Function, words: Register) -> Register:
    """The first bfloat16 of every word, and then the second of every word; every target is little-endian."""
    return f.cast("bitcast", f.joined(f.op("shl", words, 16), f.op("and", words, 0xFFFF0000)), "float")


def halves_of(f: Function, words: Register) -> Register:
    """The 16-bit values of a vector of words, in the order in which they lie in memory."""
    return interleaved(f, f.joined(f.cast("trunc", words, "i16"), upper_half(f, words)))


def interleaved(f: Function, both: Register) -> Register:
    """The lanes of a vector's first half, alternating with those of its second."""
    count = width_of(both.type) // 2
    return f.pick(both, [lane // 2 + lane % 2 * count for lane in range(2 * count)])


def join_pairs(f: Function, bits: Register) -> Register:
    """The inverse of `decode_pairs`, for the upper halves of the lanes."""
    count = width_of(bits.type) // 2
    first, second = f.pick(bits, range(count)), f.pick(bits, range(count, 2 * count))
    return f.op("or", f.op("lshr", first, 16), f.op("and", second, 0xFFFF0000))


def _decode_half(f: Function, bits: Register) -> Register:
    reals = vector("float", width_of(bits.type))
    magnitude = f.op("and", bits, 0x7FFF)
    shifted = f.op("shl", magnitude, 13)
    normal = f.op("add", shifted, (127 - 15) << 23)
    special = f.op("or", shifted, 0x7F800000)
    subnormal = f.op("fmul", f.cast("sitofp", magnitude, "float"), real_constant(reals, 2.0**-24))
    result = f.select(f.op("icmp sge", magnitude, 0x7C00), special, normal)
    result = f.select(f.op("icmp slt", magnitude, 0x0400), f.cast("bitcast", subnormal, "i32"), result)
    return f.cast("bitcast", f.op("or", result, f.op("shl", f.op("and", bits, 0x8000), 16)), "float")


def _encode_half(f: Function, value: Register) -> Register:
    bits = f.cast("bitcast", value, "i32")
    magnitude = f.op("and", bits, 0x7FFFFFFF)
    odd = f.op("and", f.op("lshr", magnitude, 13), 1)
    normal = f.op("lshr", f.op("add", f.op("sub", magnitude, ((127 - 15) << 23) - 0xFFF), odd), 13)
    # Floats near 0.5 are 2**-24 apart, as half's subnormals are, so this addition does the rounding.
    aligned = f.op("fadd", f.cast("bitcast", magnitude, "float"), real_constant(value.type, 0.5))
    subnormal = f.op("sub", f.cast("bitcast", aligned, "i32"), 0x3F000000)
    result = f.select(f.op("icmp slt", magnitude, (127 - 14) << 23), subnormal, normal)
    result = f.select(f.op("icmp sge", magnitude, (127 + 16) << 23), constant(bits.type, 0x7C00), result)
    result = f.select(f.op("icmp sgt", magnitude, 0x7F800000), constant(bits.type, 0x7E00), result)
    return f.op("or", result, f.op("and", f.op("lshr", bits, 16), 0x8000))


def unpack(f: Function, units: Register, format: Packed) -> Register:
    """From a dense string of bits, held as a vector of 8, 16 or 32-bit units, to one integer in each lane."""
    unit = int(element_of(units.type)[1:])
    places = [format.first_bit(lane) for lane in range(width_of(units.type) * unit // format.bits)]
    words = units if unit == 32 else f.cast("zext", units, "i32")
    spans = [range(place // unit, (place + format.bits - 1) // unit + 1) for place in places]
    parts = [[(n, n * unit - place) for n in span] for span, place in zip(spans, places, strict=True)]
    return f.op("and", _combine(f, words, parts), (1 << format.bits) - 1)


def pack(f: Function, words: Register, format: Packed, unit: int) -> Register:
    places = [format.first_bit(lane) for lane in range(width_of(words.type))]
    parts = [
        [(lane, place - start) for lane, place in enumerate(places) if -format.bits < place - start < unit]
        for start in range(0, len(places) * format.bits, unit)
    ]
    units = _combine(f, f.op("and", words, (1 << format.bits) - 1), parts)
    return units if unit == 32 else f.cast("trunc", units, f"i{unit}")


def _combine(f: Function, words: Register, parts: list[list[tuple[int, int]]]) -> Register:
    """Make each lane the OR of its parts: lanes of `words`, shifted left by a distance that may be negative."""
    terms = []
    for number in range(max(map(len, parts))):
        # A lane with fewer parts than the others repeats one, which changes nothing.
        layer = [own[number % len(own)] for own in parts]
        picked = f.pick(words, [lane for lane, _ in layer])
        shifted = f.op("shl", picked, constants([max(distance, 0) for _, distance in layer]))
        terms.append(f.op("lshr", shifted, constants([max(-distance, 0) for _, distance in layer])))
    return functools.reduce(functools.partial(f.op, "or"), terms)
