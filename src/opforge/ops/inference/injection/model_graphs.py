"""Run all of a model's layers as one CUDA graph, where launching their kernels takes longer than running them.

A graph serves many lengths: a prompt is padded at its end, and a token's past is masked beyond its length.
"""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from opforge.ops import graph_capture
from opforge.ops.inference.injection.attention import Span, padded_attention
from opforge.ops.inference.injection.block import Block
from opforge.ops.inference.injection.kv_cache import capacity_for, rounded_up
from opforge.ops.layers import matmul
from opforge.tensors import size_in_bytes

# A capture costs about as much as this many passes do without one.
_PASSES_BEFORE_CAPTURE = 3
_PROMPT_STEP = 32
_MOST_GRAPHS, _MOST_BYTES = 48, 128 << 20
_log = logging.getLogger("opforge")


class _Graph:
    """It writes to the blocks' buffers if it `keeps` keys and values, but leaves their lengths alone."""

    def __init__(
        self, stream: graph_capture.Stream, blocks: Sequence[Block], x: Tensor, span: Span, keeps: bool
    ) -> None:
        tokens, keys = _padded_sizes(span)
        self._x, self._end = x.new_zeros(len(x), tokens, x.shape[2]), span.start + span.tokens
        self._bias = self._angles = None
        if span.bias is not None:
            self._bias = x.new_zeros(*span.bias.shape[:2], 1 if span.bias.shape[2] == 1 else tokens, keys)
        if span.angles is not None:
            self._angles = span.angles.new_zeros(2, len(x), tokens, span.angles.shape[3])
        is_causal = span.is_causal

        def work() -> Tensor:
            padded, outputs = Span(self._x, keys, self._bias, is_causal, self._angles, self._end), [self._x]
            for block in blocks:
                heads, scale, window, *_ = block.settings
                buffer = block.cache.buffer if keeps else None
                outputs.append(
                    block(outputs[-1], functools.partial(padded_attention, heads, padded, scale, window, buffer))
                )
            return torch.stack(outputs[1:])

        work()
        self._replay, self._outputs = stream.record(work)

    def __call__(self, x: Tensor, span: Span) -> tuple[Tensor, ...]:
        if span.tokens > 1:
            # An earlier prompt may have left values that are not finite.
            self._x.zero_()
        for static, given in ((self._x, x), (self._bias, span.bias), (self._angles, span.angles)):
            if static is not None and given is not None:
                static.as_strided(given.shape, static.stride()).copy_(given)
        self._end.fill_(span.keys)
        self._replay()
        return self._outputs.narrow(2, 0, span.tokens).clone(memory_format=torch.contiguous_format).unbind()


def _padded_sizes(span: Span) -> tuple[int, int]:
    """Of the tokens and the keys."""
    if span.tokens == 1:
        return 1, capacity_for(span.keys)
    return (tokens := rounded_up(span.tokens, _PROMPT_STEP)), tokens


class ModelGraphs:
    """The graphs of one model. They hold addresses, so each is for certain weights and buffers."""

    def __init__(self) -> None:
        self.is_allowed = True
        self._weights: list[int] = []
        self._graphs: dict[Hashable, _Graph | None] = {}
        self._host_bound_passes = Counter[Hashable]()
        self._watched: tuple[graph_capture.Stream, Hashable] | None = None
        self._is_done: Callable[[], bool] = bool

    def __reduce__(self) -> tuple[object, ...]:
        return ModelGraphs, ()

    def run(self, blocks: Sequence[Block], x: Tensor, span: Span, keeps: bool) -> Sequence[Tensor]:
        """Every block's output, for a prompt or for one token after what its cache holds. Without a graph, nothing."""
        self._watched, is_alone, (tokens, keys) = None, graph_capture.is_generating_alone(), _padded_sizes(span)
        stream = graph_capture.stream_for_kernels(x.device) if self.is_allowed and blocks[0].group is None else None
        if stream is None or not 0 < len(blocks) * tokens * size_in_bytes(x) <= _MOST_BYTES * span.tokens:
            return ()
        if keeps and not _ready_caches(blocks, x, span, keys):
            return ()
        weights = [each for block in blocks for own in block.weights for each in own.values() if each is not None]
        addresses = list(map(Tensor.data_ptr, weights))
        if addresses != self._weights or max(len(self._graphs), len(self._host_bound_passes) // 16) >= _MOST_GRAPHS:
            self._weights, self._graphs, self._host_bound_passes = addresses, {}, Counter()
        buffers = tuple([block.cache.identity for block in blocks]) if keeps else ()
        bias = None if span.bias is None else (*span.bias.shape[:2], span.bias.shape[2] == 1)
        key = stream, len(x), x.shape[2], tokens, keys, bias, span.is_causal, buffers, matmul.settings()

        if key not in self._graphs:
            if tokens == 1:
                self._host_bound_passes[key] += 1
            else:
                self._watched = stream, key
            if self._host_bound_passes[key] < _PASSES_BEFORE_CAPTURE or not (is_alone and stream.has_pools()):
                return ()
            # Hooks may fetch the weights a layer at a time.
            if not all(each.numel() and each.device == x.device for each in weights):
                return ()
        # The graph's inputs are also written outside inference mode, and its results need version counters.
        with torch.inference_mode(False), torch.no_grad(), stream.lock:
            if key not in self._graphs:
                self._graphs[key] = _capture(stream, blocks, x, span, keeps)
            return graph(x, span) if (graph := self._graphs[key]) else ()

    def watch(self, layers_left: int) -> None:
        """Ahead of a layer that runs without a graph. Padding pays only if the GPU is less than a layer behind."""
        if self._watched and layers_left == 2:
            self._is_done = self._watched[0].mark()
        elif self._watched and layers_left == 1:
            self._host_bound_passes[self._watched[1]] += self._is_done()


def _ready_caches(blocks: Sequence[Block], x: Tensor, span: Span, keys: int) -> bool:
    if span.tokens == 1:
        return all(block.cache.ready_for_mask(len(x), span.keys - 1, keys) for block in blocks)
    for block in blocks:
        block.cache.open(None, x, (len(x), block.settings.heads.keys, keys, block.settings.heads.width))
    return True


def _capture(
    stream: graph_capture.Stream, blocks: Sequence[Block], x: Tensor, span: Span, keeps: bool
) -> _Graph | None:
    try:
        return _Graph(stream, blocks, x, span, keeps)
    except torch.cuda.OutOfMemoryError:
        _log.warning("opforge is launching a model's kernels one by one, because no memory is left for a graph")
        return None
