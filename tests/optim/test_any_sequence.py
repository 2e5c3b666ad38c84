"""Random sequences of what loops do to an optimizer, applied to ours and to torch's in float64.

After each action the two agree, or ours has refused by name and changed nothing. torch's values are then set to ours,
so that every comparison is as tight as that of a single step.
"""

import contextlib
import io
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import faults, gpus
from support.numerics import assert_rounds_to, assert_same, gradient, parameters, snapshot, twins
from support.references import CASES, pair

from opforge.optim.offload import buckets

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHAPES = [(4, 3, 2, 2), (6, 5), (3, 7)]
OPTIONS = [{}, {"master_weights": True}, {"stochastic_rounding": True}, {"offload": "cpu"}]
NUMBERS = st.integers(0, 5)
GRADIENTS = st.lists(
    st.sampled_from(["dense"] * 3 + ["missing", "transposed", "zero", "sparse"]), min_size=6, max_size=6
)
FAULTS = st.one_of(
    st.none(),
    st.sampled_from([*faults.MODES, "inference", "scaled", "scaled with a failing hook", "text", "overlap"]),
    st.tuples(st.just(faults.signal_at), st.integers(0, 400)),
    st.tuples(st.just(faults.no_memory_at), st.integers(0, 8)),
)


def _parameters_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def _on_host(tensor):
    """torch can lose the sign of a negated view that it converts on the way from a GPU."""
    return tensor.detach().resolve_neg().cpu()


def _gradient(param, kind):
    dense = gradient(param)
    if kind == "transposed":
        return dense.transpose(0, 1).contiguous().transpose(0, 1)
    if kind == "zero":
        return torch._efficientzerotensor(param.shape, dtype=param.dtype, device=param.device)
    if kind == "sparse":
        return dense.index_fill_(0, torch.randint(len(dense), (2,), device=dense.device), 0).to_sparse(1)
    return None if kind == "missing" else dense


class Machine(RuleBasedStateMachine):
    def __init__(self, device, case):
        super().__init__()
        self.device, self.case = device, case

    @initialize(seed=st.integers(0, 99), options=st.sampled_from(OPTIONS), is_narrow=st.booleans())
    def start(self, seed, options, is_narrow):
        torch.manual_seed(seed)
        self.options = {} if self.case == "lamb" and "offload" in options else options
        params = parameters(self.device, torch.bfloat16 if is_narrow else torch.float32, SHAPES)
        exact = twins(params, torch.float64, "cpu")
        groups = ([{"params": each[:2]}, {"params": each[2:]}] for each in (params, exact))
        self.ours, self.theirs = pair(self.case, *groups, **self.options)
        self.has_masters = self.ours.param_groups[0]["master_weights"]
        self.dtypes, self.limit = [param.dtype for param in params], None

    def pairs(self):
        return list(zip(_parameters_of(self.ours), _parameters_of(self.theirs), strict=True))

    def chosen(self, number):
        return self.pairs()[number % len(self.pairs())]

    def follow_dtype(self, number):
        """What ours must do when it next looks at the parameter."""
        param, exact = self.pairs()[number]
        self.dtypes[number], dtype = param.dtype, torch.float32 if self.has_masters else param.dtype
        for name, value in self.theirs.state.get(exact, {}).items():
            if name != "step" and value is not None:
                value.copy_(value.to(dtype))
        # A momentum that is turned off is left alone, as in torch, and keeps its bits when it is turned on again.
        (group,) = (each for each in self.ours.param_groups if any(member is param for member in each["params"]))
        buffer = (self.ours.state.get(param) or {}).get("momentum_buffer")
        if buffer is not None and buffer.dtype != dtype and not group["momentum"]:
            self.ours.state[param]["momentum_buffer"] = buffer.to(dtype)

    @invariant()
    def they_agree(self):
        for (param, exact), dtype in zip(self.pairs(), self.dtypes, strict=True):
            state = self.ours.state.get(param) or {}
            values = [(state.get("master_weight", param) if dtype == param.dtype else None, exact.data)]
            for name, value in self.theirs.state.get(exact, {}).items():
                if name == "step" and "step" in state:
                    assert state["step"] == value
                elif name != "step" and value is not None and (name in state or "offload" not in self.options):
                    values.append((state[name].to_dense(), value))
            for actual, expected in values:
                if actual is not None:
                    actual, noisy = _on_host(actual), "stochastic_rounding" in self.options
                    # With both as large as the operands, which the result may be far smaller than.
                    padded = (
                        torch.cat([each.flatten(), torch.full_like(each.flatten()[:1], 4)])
                        for each in (actual, expected)
                    )
                    assert_rounds_to(*padded, neighbours=noisy)
                    expected.copy_(actual)
            if "master_weight" in state and dtype == param.dtype:
                assert_same(param.detach(), state["master_weight"].to(param.dtype))

    @rule(kinds=GRADIENTS, fault=FAULTS, repeats=st.integers(1, 2))
    def step(self, kinds, fault, repeats):
        for _ in range(repeats):
            for (param, exact), kind in zip(self.pairs(), kinds, strict=False):
                takes_it = kind != "sparse" or self.case.startswith(("sgd", "adagrad"))
                param.grad = _gradient(param, kind if takes_it else "dense")
                exact.grad = None if param.grad is None else torch.zeros_like(exact).copy_(param.grad.to_dense())
            if self.step_ours(fault):
                self.step_theirs()
            self.they_agree()

    def step_ours(self, fault):
        """Return whether the step was taken."""
        last, before = self.ours.param_groups[-1], snapshot(self.ours)
        if isinstance(fault, tuple):
            with fault[0](fault[1]) as struck:
                self.ours.step()
            with contextlib.suppress(AssertionError):
                assert struck
                assert_same(snapshot(self.ours), before)
                return False
            return True
        if fault in ("text", "overlap", "scaled with a failing hook"):
            (param, *_), rate = last["params"], last["lr"]
            param.grad = param.detach() if fault == "overlap" else gradient(param)
            with contextlib.ExitStack() as stack, pytest.raises(Exception, match=r"lr must be|overlaps|by zero"):  # noqa: PT012
                last["lr"] = "1e-3" if fault == "text" else rate
                if "hook" in fault:
                    self.ours.grad_scale, self.ours.found_inf = torch.tensor(4.0), torch.tensor(0.0)
                    stack.enter_context(self.ours.register_step_pre_hook(lambda *_: 1 / 0))
                self.ours.step()
            last["lr"], param.grad = rate, None
            assert_same(snapshot(self.ours), before)
            return False
        if fault == "scaled":
            self.ours.grad_scale = torch.tensor(4.0, device=self.device)
            for param in (param for param, _ in self.pairs() if param.grad is not None):
                param.grad = param.grad * 4
        with (faults.MODES | {"inference": torch.inference_mode}).get(fault, contextlib.nullcontext)():
            self.ours.step()
        vars(self.ours).pop("grad_scale", None)
        return True

    def step_theirs(self):
        present = [exact for _, exact in self.pairs() if exact.grad is not None]
        for number, (_, exact) in enumerate(self.pairs()):
            if exact.grad is not None:
                self.follow_dtype(number)
        if self.limit and present:
            torch.nn.utils.clip_grad_norm_(present, self.limit)
        self.theirs.step()

    @rule(how=st.sampled_from(["file", "pickle", "itself"]))
    def save_and_load(self, how):
        # Saved state does not say which dtype its master weights belong to.
        for number, (param, _) in enumerate(self.pairs()):
            if self.dtypes[number] != param.dtype:
                (self.ours.state.get(param) or {}).pop("master_weight", None)
            self.follow_dtype(number)
        torch.save(self.ours.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        if how == "file":
            groups = [{"params": group["params"]} for group in self.ours.param_groups]
            self.ours = type(self.ours)(groups, **CASES[self.case][1], **self.options)
        self.ours.load_state_dict(saved)
        if how == "pickle":
            self.ours.zero_grad()
            self.ours = pickle.loads(pickle.dumps(self.ours))

    @rule(number=NUMBERS, change=st.sampled_from(["float32", "bfloat16", "layout", "negated"]))
    def change_a_parameter(self, number, change):
        param, exact = self.chosen(number)
        param.grad, data = None, param.data
        if change == "layout":
            param.data = data.transpose(0, -1).contiguous().transpose(0, -1)
        elif change == "negated":
            param.data = data if "offload" in self.options else torch._neg_view(data.resolve_neg().neg())
        elif data.dtype != getattr(torch, change) and data.dtype == self.dtypes[number % len(self.dtypes)]:
            param.data = data.to(getattr(torch, change))
            exact.data.copy_(_on_host(param))

    @rule(number=NUMBERS, edit=st.sampled_from(["delete", "assign", "scale in place", "none", "count"]))
    def edit_state(self, number, edit):
        param, exact = self.chosen(number)
        names = [
            name for name, value in self.theirs.state.get(exact, {}).items() if name != "step" and value is not None
        ]
        if not names or not all(name in (self.ours.state.get(param) or ()) for name in names):
            return
        for optimizer, key in ((self.ours, param), (self.theirs, exact)):
            state = optimizer.state[key]
            if edit == "delete" and "adagrad" not in self.case:
                del optimizer.state[key]
                exact.data.copy_(_on_host(param))
            elif edit == "assign":
                state.update({name: torch.full_like(key, 0.5) for name in names})
                if "sgd" in self.case:
                    state.pop("step", None)
            elif edit == "scale in place":
                for name in names:
                    state[name].mul_(2)
            elif edit == "none" and "sgd" in self.case:
                state["momentum_buffer"] = None
            elif edit == "count" and "step" in self.theirs.state[exact]:
                state["step"] = torch.tensor(3.0, dtype=torch.float64)

    @rule(number=NUMBERS, name=st.sampled_from(["lr", "weight_decay", "momentum", "maximize"]), is_on=st.booleans())
    def change_a_setting(self, number, name, is_on):
        for optimizer in (self.ours, self.theirs):
            group = optimizer.param_groups[number % len(optimizer.param_groups)]
            if name in group:
                group[name] = is_on if name == "maximize" else 0.25 * is_on

    @rule(limit=st.sampled_from([None, 0.5, 1000.0]))
    def change_the_limit(self, limit):
        self.limit = limit
        for group in self.ours.param_groups:
            group["max_grad_norm"] = limit

    @precondition(lambda self: len(self.dtypes) < 6 and "adagrad" not in self.case)
    @rule(by_hand=st.booleans())
    def add_a_group(self, by_hand):
        params = parameters(self.device, shapes=[(5, 4)])
        self.theirs.add_param_group({"params": twins(params, torch.float64, "cpu")})
        self.dtypes.append(torch.float32)
        if by_hand:
            self.ours.param_groups.append({**self.ours.defaults, "params": params})
        else:
            self.ours.add_param_group({"params": params})


def _run(device, monkeypatch, case, examples):
    monkeypatch.setattr(buckets, "size_for", lambda elements: 64)
    if device.type == "cpu":
        gpus.Simulated().install(monkeypatch)
    run_state_machine_as_test(
        lambda: Machine(device, case), settings=settings(max_examples=examples, stateful_step_count=25)
    )


@pytest.mark.parametrize("case", ["adamw", "sgd"])
def test_a_few_sequences(device, case, monkeypatch):
    _run(device, monkeypatch, case, 8)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["host", "eager"])
def test_many_sequences(use_backend, name, case, monkeypatch):
    _run(use_backend(name), monkeypatch, case, 100)
