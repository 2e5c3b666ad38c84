"""Time whole step() calls beside DeepSpeed's natively built ops and torch's fused optimizers.

Needs a toolchain, to build those ops. `report.py` turns the results into the docs' tables and charts.
A row's "ms" is with new gradients on every step, as in training.
"""

import functools
import gc
import itertools
import warnings

import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from harness import Results, native, parser_for, race
from readiness import readiness
from workloads import DTYPES, SMALL, model_for, shapes, workload

from opforge import optim

RATES = {"lr": 1e-5, "weight_decay": 0.01}
# Moments in the parameters' dtype, as the other contenders have them.
OWN_DTYPE = {"fp32_optimizer_states": False}
TABLE = 500_000, 64
_STEPS_OF_A_MOMENTUM = 20

warnings.filterwarnings("ignore", ".*bfloat16 moments")


def step_of(cls, **arguments):
    """A contender: a function from the parameters to the call that is timed."""
    return lambda params: cls(params, **RATES, **arguments).step


def on_native_op(contender):
    return lambda params: native(functools.partial(contender, params))


def deepspeed_adam(device, decoupled=True):
    if device == "cuda":
        return step_of(FusedAdam, adam_w_mode=decoupled)
    return step_of(DeepSpeedCPUAdam, adamw_mode=decoupled, **OWN_DTYPE)


def clip_then_step(params):
    optimizer = torch.optim.AdamW(params, **RATES, fused=True)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def torch_adagrad(params):
    """Fused, where torch has that for the device."""
    probe = torch.nn.Parameter(params[0].new_zeros(1))
    probe.grad = torch.zeros_like(probe)
    try:
        torch.optim.Adagrad([probe], fused=True).step()
    except (RuntimeError, NotImplementedError):
        return step_of(torch.optim.Adagrad)(params)
    return step_of(torch.optim.Adagrad, fused=True)(params)


def measure(contenders, sizes, dtype, device, seconds, streams=7, present=1.0, also_unchanged=False):
    """`streams` is how many tensors of a parameter's size our step reads or writes."""
    gc.collect()
    work = workload(sizes, DTYPES[dtype], device)
    steps = {name: contender(work.params) for name, contender in contenders.items()}
    # All of the state exists before any gradient goes missing.
    work.set_gradients()
    for step in steps.values():
        step()
    row = {"bytes": round(streams * present * work.nbytes)}
    row["ms"] = race(steps, device, seconds, work.new_gradients(present))
    if also_unchanged:
        row["same gradients ms"] = race(steps, device, seconds / 3)
        if device == "cuda":
            row["queued ms"] = race(steps, device, seconds=0, calls=3)
    return row


def adamw(device):
    pair = {"opforge": step_of(optim.AdamW), "torch": step_of(torch.optim.AdamW, fused=True)}
    everyone = pair | {"DeepSpeed": on_native_op(deepspeed_adam(device))}
    for model, dtype in ((model_for(device), "fp32"), (model_for(device), "bf16"), (SMALL, "fp32")):
        row = functools.partial(measure, everyone, shapes(model), dtype, device, 1.2, also_unchanged=True)
        yield f"{model}, {dtype}", row
    yield f"{SMALL}, half missing", functools.partial(measure, pair, shapes(SMALL), "fp32", device, 1.0, present=0.5)


def through_deepspeed(device):
    """The same DeepSpeed class on our op and on its own."""
    contenders = {"opforge": deepspeed_adam(device), "DeepSpeed": on_native_op(deepspeed_adam(device))}
    cases = [(1, 1 << power) for power in (10, 13, 16, 18, 20, 24, 28)] + [(200, 1 << 13), (200, 1 << 16)]
    for dtype, (count, size) in itertools.product(DTYPES, cases):
        row = functools.partial(measure, contenders, ((size,),) * count, dtype, device, 0.25)
        yield f"{count} of {size:,}, {dtype}", row


def _other_optimizers(device, dtype):
    """For each: its name, the `streams` of `measure`, our contender, and the peers."""
    gpu = device == "cuda"
    adam = {"torch": step_of(torch.optim.Adam, fused=True), "DeepSpeed": on_native_op(deepspeed_adam(device, False))}
    yield "Adam", 7, step_of(optim.Adam), adam
    yield "SGD", 3, step_of(optim.SGD), {"torch": step_of(torch.optim.SGD, fused=True)}
    momentum = {"torch": step_of(torch.optim.SGD, momentum=0.9, fused=True)}
    yield "SGD with momentum", 5, step_of(optim.SGD, momentum=0.9), momentum
    adagrad = {} if gpu else {"DeepSpeed": on_native_op(step_of(DeepSpeedCPUAdagrad, **OWN_DTYPE))}
    yield "Adagrad", 5, step_of(optim.Adagrad), {"torch": torch_adagrad} | adagrad
    lion = step_of(FusedLion) if gpu else step_of(DeepSpeedCPULion, **OWN_DTYPE)
    yield "Lion", 5, step_of(optim.Lion), {"DeepSpeed": on_native_op(lion)}
    lamb = {"DeepSpeed": on_native_op(step_of(FusedLamb))} if gpu and dtype == "fp32" else {}
    yield "Lamb", 11, step_of(optim.Lamb), lamb
    yield "AdamW with max_grad_norm", 8, step_of(optim.AdamW, max_grad_norm=1.0), {"torch": clip_then_step}
    if dtype == "bf16":
        plain = {"plain": step_of(optim.AdamW)}
        yield "AdamW with stochastic_rounding", 7, step_of(optim.AdamW, stochastic_rounding=True), plain
        yield "AdamW with master_weights", 15, step_of(optim.AdamW, master_weights=True), {}


def library(device):
    models = ["GPT-2", model_for(device)] if device == "cuda" else [model_for(device)]
    for model, dtype in itertools.product(models, DTYPES):
        for name, streams, ours, peers in _other_optimizers(device, dtype):
            row = functools.partial(measure, {"opforge": ours} | peers, shapes(model), dtype, device, 0.2, streams)
            yield f"{name}, {model}, {dtype}", row


def eight_bit(device):
    """flashoptim runs only on a GPU, and bitsandbytes takes many seconds on a CPU."""
    model = "GPT-2" if model_for(device) == "GPT-2" else "GPT-2 XL"
    peers = {"master_weights": step_of(optim.AdamW, master_weights=True)}
    if device == "cuda":
        import bitsandbytes
        import flashoptim

        peers |= {"flashoptim": step_of(flashoptim.FlashAdamW), "bitsandbytes": step_of(bitsandbytes.optim.AdamW8bit)}
    # In units of a bfloat16 tensor: the gradient is read, and the weights and the state are read and written.
    cases = {"AdamW": (6.0625, {}), "AdamW with stochastic_rounding": (5.0625, {"stochastic_rounding": True})}
    cases["AdamW with max_grad_norm"] = 7.0625, {"max_grad_norm": 1.0}
    for name, (streams, options) in cases.items():
        contenders = {"opforge": step_of(optim.AdamW, state_bits=8, **options)} | ({} if options else peers)
        yield f"{name}, {model}", functools.partial(measure, contenders, shapes(model), "bf16", device, 1, streams)


def measure_sparse(name, arguments, lookups, device):
    """Each step has other rows, and a few lookups more or fewer. Momentum gathers rows, so it often starts afresh."""
    gc.collect()
    table = torch.nn.Parameter(torch.randn(TABLE, device=device))
    optimizers = {"opforge": getattr(optim, name), "torch": getattr(torch.optim, name)}
    optimizers = {key: cls([table], lr=1e-3, **arguments) for key, cls in optimizers.items()}
    turns = {key: itertools.count() for key in optimizers}

    def renew(key):
        if (turn := next(turns[key])) % _STEPS_OF_A_MOMENTUM == 0 and arguments:
            optimizers[key].state.clear()
        count, generator = lookups + turn % 7 * lookups // 64, torch.Generator().manual_seed(turn)
        rows = torch.randint(TABLE[0], (count,), generator=generator).to(device)
        table.grad = None
        torch.nn.functional.embedding(rows, table, sparse=True).square().sum().backward()

    return {"ms": race({key: optimizer.step for key, optimizer in optimizers.items()}, device, 0.3, renew)}


def sparse(device):
    cases = {"SGD": ("SGD", {}), "SGD with momentum": ("SGD", {"momentum": 0.9}), "Adagrad": ("Adagrad", {})}
    for (label, case), lookups in itertools.product(cases.items(), (16, 256, 4096)):
        yield f"{label}, {lookups:,} rows", functools.partial(measure_sparse, *case, lookups, device)


SECTIONS = {
    function.__name__: function for function in (adamw, through_deepspeed, library, eight_bit, sparse, readiness)
}


def main():
    parser, default = parser_for(__doc__, SECTIONS), "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", nargs="+", choices=("cpu", "cuda"), default=[default])
    arguments = parser.parse_args()
    for device in arguments.device:
        results = Results(arguments, device)
        for section in arguments.only:
            results.measure(section, SECTIONS[section](device))


if __name__ == "__main__":
    main()
