"""What accelerate puts in an optimizer's place under ZeRO offload. A slow test starts the Trainer with it."""

import functools
import warnings

import pytest
import torch

from opforge.plugin.patches.engine import warn_about_swap

pytestmark = pytest.mark.deepspeed


class Custom(torch.optim.AdamW):
    pass


def _of_deepspeed(name):
    return lambda params, **options: getattr(pytest.importorskip("deepspeed.ops.adam"), name)(params, **options)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (torch.optim.AdamW, {}, None),
        (torch.optim.Adam, {"weight_decay": 0.1}, None),
        (_of_deepspeed("FusedAdam"), {}, None),
        (torch.optim.SGD, {"lr": 0.1}, "SGD with DeepSpeedCPUAdam for ZeRO offload, which drops the SGD update"),
        (lambda params: pytest.importorskip("transformers").Adafactor(params), {}, "Adafactor with DeepSpeedCPUAdam"),
        (Custom, {}, "drops the Custom update"),
        (torch.optim.AdamW, {"maximize": True}, "drops maximize"),
        (_of_deepspeed("FusedAdam"), {"weight_decay": 0.1}, "drops decoupled_weight_decay=True"),
    ],
)
def test_a_swap_that_changes_the_update_is_named_once(make, options, message, monkeypatch):
    swap = pytest.importorskip("accelerate.utils.deepspeed").map_pytorch_optim_to_deepspeed
    cpuinfo = pytest.importorskip("cpuinfo")
    monkeypatch.setattr(cpuinfo, "get_cpu_info", dict)
    asked = make([{"params": [torch.ones(2, requires_grad=True)]} for _ in range(2)], **options)
    check = functools.partial(warn_about_swap, asked, swap(asked))
    if message:
        with pytest.warns(UserWarning, match=f'{message}.*"zero_force_ds_cpu_optimizer": false') as caught:
            check()
        assert len(caught) == 1
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check()
    assert not caught
