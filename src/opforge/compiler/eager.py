"""Interpret a graph with torch's own operators. This also settles what each operation means."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opforge.compiler.graph import Graph, Node

# Temporaries are this long whatever the tensor's size. On the CPU they should stay in the cache;
# elsewhere each operation costs a launch.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 16, 1 << 21

_WORD = 0xFFFFFFFF


def _dithered(value: Tensor, noise: Tensor) -> Tensor:
    bits = (value.float().view(torch.int32) + (noise & 0xFFFF).int()) & -0x10000
    return torch.where(value.isnan(), value, bits.view(torch.float32))


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": operator.abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_right": operator.rshift,
    "sqrt": torch.sqrt,
    "where": torch.where,
    "word": Tensor.long,
    "dithered": _dithered,
}

_REDUCERS: dict[str, Callable[[Tensor], Tensor]] = {"sum": torch.sum, "max": torch.max, "all": torch.min}


def scalar_device(device: torch.device) -> torch.device:
    """Where the float64 values for tensors on this device are kept."""
    return torch.device("cpu") if device.type == "mps" else device


def apply(node: Node, values: dict[Node, Tensor]) -> Tensor:
    args = [values[arg] for arg in node.args]
    if node.op == "rounded":
        return args[0].to(node.detail).to(args[0].dtype)
    result = _OPERATIONS[node.op](*args)
    return result & _WORD if node.kind == "word" else result


def run(
    graph: Graph,
    operands: Sequence[Tensor],
    scalars: Sequence[float | Tensor],
    results: Tensor | None,
) -> None:
    """Run one row: flat tensors and then cells; scalars and then device scalars; one slot per reduction."""
    signature = graph.signature
    tensors = dict(zip(signature.operands, operands, strict=True))
    numbers = tensors | dict(zip(signature.scalars + signature.device_scalars, scalars, strict=True))
    device, size = operands[0].device, operands[0].numel()
    real = torch.float64 if any(operand.dtype == torch.float64 for operand in operands) else torch.float32

    uniforms = _uniforms(graph, numbers, scalar_device(device))
    broadcast = {
        node: uniforms[node].to(real if node.kind == "real" else uniforms[node].dtype).to(device)
        for node in graph.broadcast
    }
    totals = [
        [torch.full((), reduction.identity, dtype=torch.float64, device=scalar_device(device))]
        for reduction in graph.reductions.values()
    ]
    chunk = _CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK
    for start in range(0, size, chunk):
        stop = min(start + chunk, size)
        values = dict(broadcast)
        for node in graph.varying:
            if node.op == "input":
                # A copy, because a rule may return one input's old value as another's new one.
                values[node] = tensors[node.detail][start:stop].to(real, copy=True)
            elif node.op == "index":
                values[node] = (torch.arange(start, stop, device=device) >> node.detail) & _WORD
            else:
                values[node] = apply(node, values)
        for name, node in graph.stores.items():
            tensors[name][start:stop].copy_(values[node])
        for parts, reduction in zip(totals, graph.reductions.values(), strict=True):
            terms = values[reduction.node].to(scalar_device(device)).double().expand(stop - start)
            parts.append(reduce_in_order(reduction.op, terms))

    for name, node in graph.cell_stores.items():
        tensors[name].copy_(uniforms[node].float())
    if results is not None:
        for slot, parts, reduction in zip(results, totals, graph.reductions.values(), strict=True):
            slot.copy_(reduce_in_order(reduction.op, torch.stack(parts)))


def reduce_in_order(op: str, terms: Tensor) -> Tensor:
    # How torch.sum splits a long CPU tensor depends on the number of threads.
    return terms.cumsum(0)[-1].clone() if op == "sum" and terms.is_cpu else _REDUCERS[op](terms)


def _uniforms(graph: Graph, numbers: dict[str, float | Tensor], device: torch.device) -> dict[Node, Tensor]:
    dtypes = {"real": torch.float64, "bool": torch.bool, "word": torch.int64}
    values: dict[Node, Tensor] = {}
    for node in graph.uniform:
        if node.args:
            values[node] = apply(node, values)
            continue
        number = numbers[node.detail] if node.op == "input" else node.detail
        if isinstance(number, Tensor):
            values[node] = number.to(device).to(torch.float64, copy=True).reshape(())
        else:
            values[node] = torch.full((), number, dtype=dtypes[node.kind], device=device)
    return values
