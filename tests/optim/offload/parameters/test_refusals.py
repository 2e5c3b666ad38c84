"""What cannot be right is refused by name, before anything is changed."""

import json

import pytest
import torch
from support.processes import launch
from torch import nn

import opforge
from opforge import optim


def model_with(weight=None):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[1].weight if weight is None else weight(model)
    return model


def with_gradient(model):
    model[1].weight.grad = torch.ones(4, 4)
    return model[1].weight


def with_view(model):
    model.transposed = model[1].weight.t()
    return model[1].weight


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda model: nn.Parameter(torch.ones(4, 4, device="meta")), "'1.weight' is on the meta device"),
        (lambda model: nn.UninitializedParameter(), "'1.weight' is a UninitializedParameter"),
        (lambda model: nn.Parameter(torch.ones(4, 4, dtype=torch.complex64)), "'1.weight' must be real and dense"),
        (lambda model: nn.Parameter(torch.eye(4).to_sparse()), "'1.weight' must be real and dense"),
        (lambda model: nn.Parameter(model[0].weight.data), "'1.weight' overlaps '0.weight'"),
        (with_gradient, "'1.weight' has a gradient"),
        (with_view, "something else refers to the parameter '1.weight'"),
    ],
)
def test_parameters(gpu, weight, message):
    model = model_with(weight)
    with pytest.raises(ValueError, match=message):
        opforge.offload_parameters(model, gpu.device)
    assert (type(model[0].weight), model[0].bias.is_cpu) == (nn.Parameter, True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": [torch.ones(1)]}, TypeError, "needs a torch.nn.Module, not list"),
        ({"device": "meta"}, ValueError, "on a CUDA GPU or the CPU, not on meta"),
        ({"device": "cuda:99"}, ValueError, "sees no GPU 'cuda:99'. Pass device=\"cpu\""),
        ({"blocks": "layers"}, ValueError, "'layers' is not among the model's modules"),
        ({"blocks": [nn.Linear(1, 1)]}, ValueError, "the given Linear is not among"),
        ({"blocks": [3]}, TypeError, "blocks must be modules"),
        ({"blocks": 3}, TypeError, "blocks must be modules"),
    ],
)
def test_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        opforge.offload_parameters(**{"model": model_with(), "device": "cpu"} | arguments)


def test_a_second_call(gpu):
    model = opforge.offload_parameters(model_with(), gpu.device)
    for again in (model, model[0], nn.Sequential(model)):
        with pytest.raises(ValueError, match="has already been called"):
            opforge.offload_parameters(again, gpu.device)


def test_our_optimizers_need_offload(gpu):
    model = model_with()
    early = optim.AdamW(model.parameters())
    opforge.offload_parameters(model, gpu.device)(torch.ones(4, device=gpu.device)).sum().backward()
    for use in (early.step, lambda: optim.Lamb(model.parameters())):
        with pytest.raises(ValueError, match='the optimizer needs offload="cpu"'):
            use()


def test_torchs_optimizers_are_said_to_be_slow(gpu):
    model = opforge.offload_parameters(model_with(), gpu.device)
    model[0].weight.grad = torch.ones(4, 4, device=gpu.device)
    with pytest.warns(UserWarning, match=r"SGD keeps its state on the GPU.* Use an optimizer from opforge\.optim"):
        torch.optim.SGD(model.parameters()).step()


def test_grad_scaler(gpu):
    model, scaler = opforge.offload_parameters(model_with(), gpu.device), torch.amp.GradScaler(gpu.device.type)
    optimizer = optim.AdamW(model.parameters(), offload="cpu", max_grad_norm=1)
    scaler.scale(model(torch.ones(4, device=gpu.device)).sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler, and neither can offload_parameters"):
        scaler.step(optimizer)


def test_data_parallel(gpu):
    with pytest.raises(ValueError, match=r"DataParallel.* CUDA_VISIBLE_DEVICES"):
        nn.DataParallel(opforge.offload_parameters(model_with(), gpu.device))


def test_accelerates_hooks_before_and_after(gpu):
    accelerate = pytest.importorskip("accelerate")
    with pytest.raises(ValueError, match="accelerate's offload hooks"):
        opforge.offload_parameters(accelerate.cpu_offload(model_with(), gpu.device), gpu.device)
    model = accelerate.cpu_offload_with_hook(opforge.offload_parameters(model_with(), gpu.device), gpu.device)[0]
    with pytest.raises(ValueError, match="accelerate's offload hooks"):
        model(torch.ones(4))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph():
    model, x = opforge.offload_parameters(model_with()), torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="a CUDA graph cannot be used"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model[0](x)


@pytest.mark.deepspeed
@pytest.mark.engine
@pytest.mark.needs(torch="2.6")
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ddp_fsdp2_and_deepspeed_before_and_after(accelerator, tmp_path):
    launch("python", 1, "wrap_offloaded.py", tmp_path / "errors.json", accelerator=accelerator)
    errors = json.loads((tmp_path / "errors.json").read_text())
    assert list(errors) == ["DDP", "FSDP2", "DeepSpeed's engine"]
    for name, messages in errors.items():
        assert [each.startswith(f"offload_parameters cannot be used with {name}.") for each in messages] == [True] * 2


def test_several_ranks(monkeypatch):
    monkeypatch.setattr("opforge.optim.offload.parameters.conflicts.has_several_ranks", lambda: True)
    with pytest.raises(ValueError, match="several ranks"):
        opforge.offload_parameters(model_with(), "cpu")
