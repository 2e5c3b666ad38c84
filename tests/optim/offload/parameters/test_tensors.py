"""An offloaded parameter behaves as one in GPU memory does, or refuses."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import gpus
from support.numerics import assert_same
from torch import nn
from torch.nn import functional

import opforge
from opforge import optim

pytestmark = pytest.mark.filterwarnings("ignore:.*copied back", "ignore:.*which is slow")


def pair(gpu, make=lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))):
    """The same model in GPU memory, and offloaded."""
    model = make()
    return copy.deepcopy(model).to(gpu.device), opforge.offload_parameters(model, gpu.device)


def plain(tensor):
    return tensor.detach().clone()


VIEWS = {
    "t": torch.t,
    "rows": lambda w: w[1:],
    "every other": lambda w: w[:, ::2],
    "chunk": lambda w: w.chunk(2, dim=1)[-1],
    "unbind": lambda w: w.unbind()[-1][None],
    "reshape": lambda w: w.reshape(1, -1),
    "contiguous": torch.Tensor.contiguous,
    "data": lambda w: w.data,
    "double": torch.Tensor.double,
    "bfloat16": torch.Tensor.bfloat16,
    "float": torch.Tensor.float,
}
_ACTIONS = st.tuples(st.sampled_from([*VIEWS, "add", "copy", "assign", "step"]), st.integers(0, 50), st.integers(0, 50))


@given(actions=st.lists(_ACTIONS, min_size=4, max_size=14), mode=st.sampled_from([torch.no_grad, torch.inference_mode]))
def test_any_sequence_of_views_casts_and_writes(actions, mode):
    def run(model, **options):
        weight, optimizer = model[0].weight, optim.AdamW(model.parameters(), lr=0.5, **options)
        tensors = [weight]
        for name, first, second in actions:
            tensor, other = tensors[first % len(tensors)], tensors[second % len(tensors)]
            if name == "step":
                model(torch.ones(8)).sum().backward()
                optimizer.step()
            elif name == "assign":
                weight.data = weight.detach() * 3
            else:
                with mode():
                    if name == "add":
                        tensor.add_(other.float().clone().max())
                    elif name == "copy":
                        tensor[:1] = second
                    elif (view := VIEWS[name](tensor)).numel():
                        tensors.append(view)
        return [plain(each) for each in tensors], [each.stride() for each in tensors], model(torch.ones(8))

    with pytest.MonkeyPatch.context() as monkeypatch:
        resident, offloaded = pair(gpus.Simulated().install(monkeypatch))
        assert_same(run(offloaded, offload="cpu"), run(resident))


class Uses(nn.Module):
    def __init__(self, use, shape):
        super().__init__()
        self.use, self.weight = use, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.use(self.weight, x)


def _spectral(weight, x):
    return torch.fft.irfft(torch.fft.rfft(x) @ torch.view_as_complex(weight))


def _experts(weight, x):
    return sum(functional.linear(x, weight[number]) for number in (2, 0))


LAYERS = {
    "linear on a slice": lambda: Uses(lambda w, x: functional.linear(x[:, -1:], w), (96, 64)),
    "experts": lambda: Uses(_experts, (3, 8, 64)),
    "einsum": lambda: Uses(lambda w, x: torch.einsum("bsd,hde->bshe", x, w), (2, 64, 8)),
    "complex": lambda: Uses(_spectral, (33, 33, 2)),
    "cast by hand": lambda: Uses(lambda w, x: x.double() @ w.double(), (64, 8)),
    "cat": lambda: Uses(lambda w, x: x @ torch.cat([w, w.flip(0)], 1), (64, 8)),
    "embedding with max_norm": lambda: Uses(lambda w, x: functional.embedding((x > 0).long(), w, max_norm=1), (2, 8)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 8)),
    "transformer": lambda: nn.TransformerEncoderLayer(64, 2, 32, batch_first=True),
    "lstm": lambda: nn.LSTM(64, 8),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_train_and_evaluate_to_the_same_bits(name, gpu):
    def run(model):
        torch.manual_seed(1)
        x = torch.randn(3, 5, 64).to(gpu.device).requires_grad_()
        results = [model(x)]
        (results[0][0] if name == "lstm" else results[0]).square().sum().backward()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                results.append(model.eval()(x.detach()))
                with torch.autocast(gpu.device.type, torch.bfloat16, enabled=autocasts):
                    results.append(model(x.detach()))
        return results, x.grad, [plain(each.grad) for each in model.parameters()], model.state_dict()

    # On the CPU alone, torch takes the transformer's fused operator under autocast.
    autocasts = name not in ("complex", "lstm") and (name, gpu.device.type) != ("transformer", "cpu")
    resident, offloaded = pair(gpu, LAYERS[name])
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_same(run(offloaded), run(resident))


def test_a_gradient_of_a_gradient(gpu):
    def run(model):
        x = torch.ones(2, 8, device=gpu.device, requires_grad=True)
        torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()
        return plain(model[0].weight.grad), torch.autograd.grad(model(x).sum(), model[2].weight)

    assert_same(*map(run, pair(gpu)))


@pytest.mark.parametrize("make", [optim.Adam, optim.SGD, optim.Lion, optim.Adagrad, torch.optim.AdamW, torch.optim.SGD])
def test_other_optimizers(make, gpu):
    def run(model, **options):
        optimizer = make(
            model.parameters(), lr=0.1, **(options if "opforge" in make.__module__ else {"foreach": False})
        )
        for _ in range(3):
            model(torch.ones(8, device=gpu.device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    resident, offloaded = pair(gpu)
    assert_same(run(offloaded, offload="cpu"), run(resident))


def test_a_sparse_gradient(gpu):
    def run(model):
        optimizer = optim.SGD(model.parameters(), lr=0.5, offload="cpu")
        model(torch.tensor([1, 3], device=gpu.device)).sum().backward()
        optimizer.step()
        return model.state_dict()

    assert_same(*map(run, pair(gpu, lambda: nn.Embedding(5, 4, sparse=True))))


@pytest.mark.parametrize("gradients", [False, True])
def test_an_optimizer_and_hooks_from_before_the_call_still_work(gpu, gradients):
    def run(place):
        torch.manual_seed(0)
        model = nn.Linear(8, 8)
        optimizer = optim.AdamW(model.parameters(), max_grad_norm=1, offload="cpu", offload_gradients=gradients)
        model.weight.register_hook(torch.triu)
        model.weight.note = "kept"
        place(model, gpu.device)
        model(torch.ones(8, device=gpu.device)).sum().backward()
        optimizer.step()
        assert (isinstance(model.weight, nn.Parameter), model.weight.note) == (True, "kept")
        return model.state_dict()

    assert_same(run(opforge.offload_parameters), run(nn.Module.to))


def test_backward_after_a_step_is_refused_as_in_gpu_memory(gpu):
    model, x = pair(gpu)[1], torch.ones(2, 8, device=gpu.device)
    optimizer, early = optim.AdamW(model.parameters(), offload="cpu"), model(x).sum()
    model(x).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        early.backward()


@pytest.mark.filterwarnings("ignore:.*TypedStorage")
def test_a_state_dict_has_the_hosts_own_tensors(gpu):
    def run(model):
        x, saved, results = torch.ones(8, device=gpu.device), model.state_dict(), []
        for write, call in ((saved["0.weight"].mul_, model[0]), (saved["2.weight"].data.mul_, model)):
            results.append(call(x).cpu())
            write(2)
            results.append(call(x).cpu())
        return results

    resident, offloaded = pair(gpu)
    assert_same(run(offloaded), run(resident))
    for saved in (offloaded.state_dict()["0.weight"], offloaded[0].state_dict()["weight"]):
        assert (type(saved), saved.is_cpu, saved.untyped_storage().nbytes()) == (torch.Tensor, True, 4 * 64)
    assert offloaded.state_dict(keep_vars=True)["0.weight"] is offloaded[0].weight


def test_moving_the_model_leaves_the_weights_on_the_host(gpu):
    resident, offloaded = pair(gpu)
    x = torch.ones(8, device=gpu.device)
    offloaded(x).sum().backward()
    resident(x).sum().backward()
    offloaded.to(gpu.device).cpu().to(gpu.device, torch.float32)
    assert "on the host" in repr(offloaded[0].weight)
    assert offloaded[0].weight.tolist() == resident[0].weight.tolist()
    assert_same(*((each(x), plain(each[0].weight.grad)) for each in (offloaded, resident)))


def _through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _through_a_file, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_plain_weights_on_the_cpu_and_can_be_offloaded_again(gpu, duplicate):
    def step(model, optimizer):
        model.zero_grad()
        model(torch.ones(8, device=gpu.device)).sum().backward()
        optimizer.step()
        return copy.deepcopy(model.state_dict())

    model = pair(gpu)[1]
    optimizer = optim.AdamW(model.parameters(), offload="cpu", state_bits=8)
    step(model, optimizer)
    model.zero_grad()
    other, its_optimizer = duplicate((model, optimizer))
    assert (type(other[0].weight), other[0].weight.is_cpu) == (nn.Parameter, True)
    expected = step(model, optimizer)
    assert_same(step(opforge.offload_parameters(other, gpu.device), its_optimizer), expected)


@pytest.mark.parametrize(("before", "after"), [(8, 32), (32, 8)])
def test_state_is_converted_when_it_is_loaded(gpu, before, after):
    def run(model):
        optimizer = None
        for bits in (before, after):
            old, optimizer = optimizer, optim.AdamW(model.bfloat16().parameters(), offload="cpu", state_bits=bits)
            if old:
                optimizer.load_state_dict(old.state_dict())
                optimizer.param_groups[0].update(state_bits=bits, master_weights=bits == 32)
            model(torch.ones(8, device=gpu.device, dtype=torch.bfloat16)).sum().backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_same(*map(run, pair(gpu, lambda: nn.Linear(8, 8).bfloat16())))


def test_under_torch_compile(gpu):
    def run(model):
        result = torch.compile(model, backend="aot_eager")(torch.ones(2, 8, device=gpu.device))
        result.sum().backward()
        return result, plain(model[0].weight.grad)

    assert_same(*map(run, pair(gpu)))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (nn.Module.double, "cannot be replaced with .* of torch.float64"),
        (lambda model: setattr(model[0].weight, "data", torch.ones(9, 8)), r"cannot be replaced with \(9, 8\)"),
        (lambda model: model[0].weight.data_ptr(), "no address on the GPU"),
        (lambda model: model[0].weight.data.unsqueeze_(0), "aten::unsqueeze_ cannot work"),
        (lambda model: torch.neg(model[0].bias.data[:2], out=model[0].weight.data), "resize"),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_what_would_leave_the_hosts_memory_is_refused(gpu, use, message):
    resident, offloaded = pair(gpu)
    with pytest.raises(RuntimeError, match=message):
        use(offloaded)
    assert_same(offloaded.state_dict(), resident.state_dict())
