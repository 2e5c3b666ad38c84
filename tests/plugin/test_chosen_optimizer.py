"""`OPFORGE_OPTIMIZER`: how it is read, and the real Trainer and TRL with it."""

import importlib.util
import json

import pytest
from support.processes import SCRIPTS, launch, run

from opforge import optim
from opforge.plugin.optimizer_choice import parse

needs_transformers = pytest.mark.needs(transformers="5")
each_accelerator = pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.mark.parametrize(
    "text",
    [
        "AdamW,state_bits=8,offload=cpu,amsgrad=True",
        " adamw , state_bits = 8, OFFLOAD=CPU, amsgrad=true,\r\n",
        "\"AdamW,state_bits=8,offload='cpu',amsgrad=TRUE\"",
    ],
)
def test_it_is_read_as_people_type_it(text):
    assert parse(text) == (optim.AdamW, {"state_bits": 8, "offload": "cpu", "amsgrad": True})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("AdamW8bit", "no optimizer 'AdamW8bit'. Start with one of Adagrad, Adam, AdamW, Lamb, Lion, SGD"),
        ("state_bits=8", "no optimizer 'state_bits=8'"),
        ("AdamW state_bits=8", "separated by commas"),
        (",", "no optimizer ''"),
        (
            "AdamW,statebits=8",
            "no option 'statebits'. It has amsgrad, master_weights, maximize, offload, offload_gradients, seed, "
            "state_bits, stochastic_rounding",
        ),
        ("Lion,momentum=0.9", "Lion has no option 'momentum'"),
        ("AdamW,lr=1e-5", "Set learning_rate in its arguments"),
        ("AdamW,stochastic_rounding", "needs a value"),
        ("AdamW,seed=1,seed=2", "seed is given twice"),
        ("\x1b[2JAdamW", r"'\\x1b\[2JAdamW'"),
    ],
)
def test_a_mistake_is_an_error_that_lists_the_choices(text, message):
    with pytest.raises(ValueError, match=f"^OPFORGE_OPTIMIZER: .*{message}"):
        parse(text)


@needs_transformers
def test_unset_it_imports_and_patches_nothing_and_setting_it_later_is_noticed():
    code = """
import sys
from transformers import Trainer
assert not any(hasattr(each, "__wrapped__") for each in (Trainer.get_optimizer_cls_and_kwargs, Trainer.__init__))
assert not [name for name in sys.modules if name.startswith(("opforge.optim", "opforge.plugin.patches.trainer"))]

import os, accelerate
os.environ["OPFORGE_OPTIMIZER"] = "AdamW"
accelerate.Accelerator().clip_grad_norm_([], 1.0)
"""
    assert "set after the Trainer was imported" in run("-c", code, HF_HUB_OFFLINE=1).stdout


def results_of(job, folder, accelerator):
    settings = {"accelerator": accelerator, "HF_HUB_OFFLINE": 1, "OPFORGE_OPTIMIZER": "AdamW"}
    if job == "deepspeed":
        launch("python", 1, "train_chosen.py", job, folder, **settings)
    else:
        run(SCRIPTS / "train_chosen.py", job, folder, **settings)
    return json.loads((folder / "results.json").read_text())


def assert_like_torchs(result):
    assert result["class"].startswith("opforge.")
    assert result["distance"] < 1e-6
    assert result["norms"] == pytest.approx(result["expected norms"], rel=1e-4)
    assert min(result["norms"]) > 0.5


@needs_transformers
@each_accelerator
def test_the_trainer(accelerator, tmp_path):
    results = results_of("plain", tmp_path, accelerator)
    for name in ("float32", "no limit", "new limit"):
        assert_like_torchs(results[name])
    (line,) = results["float32"]["said"]
    assert "uses AdamW(lr=0.01, betas=(0.9, 0.99), eps=0.001, max_grad_norm=0.5) in place of adamw_torch" in line
    # Four steps move a weight by up to 0.04, and converting rounds a moment by up to a sixteenth.
    assert 0 < results["from torch's checkpoint"]["distance"] < 0.02 / 8
    for name in (name for name in results if name.startswith("AdamW,state_bits=8")):
        assert (results[name]["distance"], "weight_remainder" in results[name]["state"]) == (0, True), name
        assert results[name]["norms"] == pytest.approx(results[name]["expected norms"], rel=2**-7)
    assert results["float16"]["norms"][0] == pytest.approx(results["float16"]["expected norms"][0], rel=0.01)

    own = results["the script's own"]
    assert (own["class"], own["distance"]) == ("torch.optim.sgd", 0)
    assert own["said"] == ["[opforge] OPFORGE_OPTIMIZER is not used, because the script has its own optimizer"]
    assert "OPFORGE_OPTIMIZER: there is no optimizer 'AdamX'" in results["AdamX"]["error"]
    assert "OPFORGE_OPTIMIZER: state_bits must be 8, 32 or None" in results["AdamW,state_bits=4"]["error"]
    assert "OPFORGE_OPTIMIZER: Lamb does not support offload" in results["Lamb,offload=cpu"]["error"]


@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs TRL")
def test_trl(tmp_path):
    results = results_of("trl", tmp_path, "cpu")
    assert_like_torchs(results["float32"])
    assert 0 < results["8-bit"]["distance"] < 0.04 / 8
    assert "exp_avg_codes" in results["8-bit"]["state"]
    assert results["resumed"]["distance"] == 0


@needs_transformers
@pytest.mark.deepspeed
@pytest.mark.engine
@pytest.mark.slow
def test_deepspeed_keeps_its_optimizer_and_a_line_says_so(tmp_path):
    result = results_of("deepspeed", tmp_path, "cpu")
    assert result["said"] == ["[opforge] OPFORGE_OPTIMIZER is not used, because DeepSpeed manages the optimizer"]
