"""What the codecs need to keep updates that are smaller than a 16-bit weight can show."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from opforge.compiler.language import vocabulary as v
from opforge.compiler.language.vocabulary import Value, bits_of, from_bits, rounded, where, word

Index = tuple[Value, Value]
"""The low and high words of an element's place in its tensor's memory."""

_NAN_BITS = 0x7FC00000
_SMALLEST_NORMAL_BITS = {torch.bfloat16: 1 << 23, torch.float16: (127 - 14) << 23}
_REMAINDER_UNIT = {torch.bfloat16: 1 << 8, torch.float16: 1 << 5}
"""What a remainder of 1 adds to a float32's bits: a 256th of the gap between 16-bit weights."""


def current_master(master: Value, param: Value, dtype: torch.dtype) -> Value:
    """The master weight, unless someone has written another value to the parameter since the last step."""
    return where(rounded(master, dtype) == param, master, param)


def _has_remainder(weight: Value, dtype: torch.dtype) -> Value:
    """Whether it is finite and larger than the smallest normal number, in one comparison. Doubling drops the sign."""
    least = 2 * (_SMALLEST_NORMAL_BITS[dtype] + 1)
    return bits_of(weight) * 2 - least < 2 * 0x7F800000 - least


def joined(weight: Value, remainder: Value, dtype: torch.dtype) -> Value:
    """A 16-bit weight, moved away from zero by a signed byte's 256ths of its gap.

    Any remainder leaves the result within half a gap. Weights that are tiny or not finite ignore theirs.
    """
    unit, bits = _REMAINDER_UNIT[dtype], bits_of(weight)
    return where(_has_remainder(weight, dtype), from_bits(bits + ((remainder ^ 0x80) - 0x80) * unit), weight)


def split(value: Value, noise: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """The weight and remainder for `joined`. The value is rounded to those 24 bits at random, without bias."""
    unit = _REMAINDER_UNIT[dtype]
    # Devices differ in the bits of a NaN, and adding to them could overflow.
    bits = where(value == value, bits_of(value) + (noise & (unit - 1)), _NAN_BITS)
    nearest, remainder = from_bits((bits + 128 * unit) & (1 << 32) - 256 * unit), bits >> (unit.bit_length() - 1)
    if dtype == torch.bfloat16:
        return nearest, remainder
    # float16's subnormals are ordinary weights, such as a bias that starts at zero. They are rounded at random.
    info = torch.finfo(dtype)
    jitter = (from_bits((noise & 0xFFF) * 0x800 + 0x3F800400) - 1.5) * (info.smallest_normal * info.eps)
    is_normal = abs(value) >= info.smallest_normal * (1 + info.eps / 2)
    return where(is_normal, nearest, value + jitter), where(is_normal, remainder, 0)


def remainder_of(master: Value, dtype: torch.dtype) -> Value:
    """The remainder that comes nearest to a master weight, beside the weight that the master rounds to."""
    unit, weight = _REMAINDER_UNIT[dtype], rounded(master, dtype)
    shifted = (bits_of(master) - bits_of(weight) + (128 * unit + unit // 2)) >> (unit.bit_length() - 1)
    return where(_has_remainder(weight, dtype), where(shifted < 255, shifted, 255) ^ 0x80, 0)


def master_of(weight: Value, remainder: Value, dtype: torch.dtype) -> Value:
    """`joined`, but a tie is broken towards the weight, or `current_master` would take the master for a stale one."""
    master = joined(weight, remainder, dtype)
    is_astray = (rounded(master, dtype) != weight) & (weight == weight)
    return where(is_astray, from_bits(bits_of(master) + 1), master)


def index_from(first: Index) -> Index:
    """The element's index, for an entry that is the part of a tensor from `first` on."""
    low, high = v.element_index()
    moved = low + first[0]
    return moved, high + first[1] + v.word_where(moved < low, 1, 0)


def random_words(index: Index, *keys: Value) -> Iterator[Value]:
    """Endless words, each with 16 new random low bits for every element.

    The bits are a function of the keys (whole scalars below 2**32), the element's index and the word's place in
    the sequence, and of nothing else.
    """
    # Two words of key, so that no two tensors or steps walk the same sequence from different starts.
    outer, inner = mix(word(keys[0]), 0x243F6A88), mix(word(keys[0]), 0x13198A2E)
    for key in keys[1:]:
        outer, inner = mix(outer ^ word(key), inner), mix(inner + word(key), outer)
    low, high = index
    bits = mix(low + outer, inner + high * 0x9E3779B9)
    while True:
        yield bits
        yield bits >> 16
        bits = mix(bits, outer)


def multiples(words: Iterator[Value]) -> Iterator[Value]:
    """Endless words of 20 random bits for the price of one of `random_words`: a multiplicative generator's top bits."""
    bits = next(words)
    while True:
        yield bits >> 12
        bits = bits * 0x93D765DD


def mix(x: Value, key: Value | int) -> Value:
    """A keyed permutation of words: MurmurHash3's finaliser, with the key added half way."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B + key
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
