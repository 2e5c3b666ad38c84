"""Moments in 8 bits: small floats, in blocks that share a scale.

The floats with three mantissa bits form a grid of eight steps to a factor of two. A block's scale is the point of the
grid that code 0 stands for, and a code counts steps up from it. So decoding and encoding are integer additions on a
float's bits, and a value is not rounded again when its block's scale moves. The scale is as low as the block's largest
finite value allows. The highest code stands for infinity and NaN, which therefore stay in their own element.

Rounding adds random bits and truncates. That has no bias, so a moment follows changes far below one step.
"""

from __future__ import annotations

from opforge.compiler.language.vocabulary import (
    Value,
    bits_of,
    from_bits,
    group_max,
    is_finite,
    where,
    word,
    word_where,
)

SIZE = 128
"""The elements in a block, in the order of the parameter's memory."""
_STEP_BITS = 20
_STEP = 1 << _STEP_BITS
NEAREST = _STEP // 2
"""In place of the noise, this rounds to the nearest step."""
_MOST_FINER = 3
_SPARE_CODES = 3
"""The highest, and room to add the scale to the largest value and to round it up."""
_INFINITY = 0x7F800000


def decode_unsigned(code: Value, scale: Value) -> Value:
    finer = bits_of(scale) & _MOST_FINER
    return _from_steps(code, bits_of(scale) - finer, finer, 0xFF)


def encode_unsigned(value: Value, noise: Value) -> tuple[Value, Value]:
    """For a second moment. The codes span a factor of 2**31 at most, and a smaller value is raised to the scale.

    It must not round to zero, which would make the next update huge. It also moves so slowly that rounding errors add
    up over thousands of steps. So a block of like values gets up to three more mantissa bits, counted in its scale's
    lowest two bits.
    """
    finite = _finite(abs(value))
    largest, finer = bits_of(group_max(finite)), word(0)
    span = largest - bits_of(abs(group_max(-finite)))
    for bits in range(1, _MOST_FINER + 1):
        finer = word_where(span < (0xFF - _SPARE_CODES) * _STEP >> bits, bits, finer)
    scale, bits_of_value = _scale(largest, finer, 0xFF), bits_of(abs(value))
    raised = where(bits_of_value < scale, scale, bits_of_value)
    return _to_steps(raised, scale, finer, noise, 0xFF), from_bits(scale + finer)


def decode_signed(code: Value, scale: Value) -> Value:
    magnitude = _from_steps(code & 0x7F, bits_of(scale), 0, 0x7F) - scale
    return from_bits(bits_of(magnitude) | (code & 0x80) << 24)


def encode_signed(value: Value, noise: Value) -> tuple[Value, Value]:
    """For a first moment: a sign, and the steps of the magnitude plus the scale.

    Code 0 is thus zero, and the steps near it are even. They reach as far down as the root of a second moment does.
    """
    scale = _scale(bits_of(group_max(_finite(abs(value)))), 0, 0x7F)
    steps = _to_steps(bits_of(abs(value) + from_bits(scale)), scale, 0, noise, 0x7F)
    return where(value < 0, steps | 0x80, steps), from_bits(scale)


def _finite(magnitude: Value) -> Value:
    return where(is_finite(magnitude), magnitude, 0.0)


# These take floats as their bits. `finer` is the number of mantissa bits beyond three.


def _scale(largest: Value, finer: Value | int, highest: int) -> Value:
    step_bits, reach = _STEP_BITS - finer, highest - _SPARE_CODES
    steps = largest >> step_bits
    return word_where(steps < reach, 0, steps - reach) << step_bits


def _from_steps(steps: Value, scale: Value, finer: Value | int, highest: int) -> Value:
    return from_bits(word_where(steps == highest, _INFINITY, scale + (steps << _STEP_BITS - finer)))


def _to_steps(bits: Value, scale: Value, finer: Value | int, noise: Value, highest: int) -> Value:
    step_bits = _STEP_BITS - finer
    above, most = bits - scale, highest << step_bits
    return (where(above < most, above, most) + ((noise & _STEP - 1) >> finer)) >> step_bits
