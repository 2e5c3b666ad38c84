"""examples/offload.py, on a tiny model of our own."""

import runpy
import shutil
import sys

import pytest
import torch
from support.numerics import assert_same
from support.processes import ROOT


@pytest.fixture
def example(tmp_path, monkeypatch):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("?abcdefg")}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, max_position_embeddings=16, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("a b c d e f g " * 40)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    def run(*options):
        given = [tmp_path / "model", tmp_path / "text", "--output", tmp_path / "out", "--length", 8, *options]
        monkeypatch.setattr(sys, "argv", ["offload.py", *map(str, given)])
        runpy.run_path(str(ROOT / "examples" / "offload.py"), run_name="__main__")
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")

    return run


@pytest.mark.parametrize("bits", [(), ("--state-bits", 8)])
@pytest.mark.needs(transformers="5")
def test_it_learns_saves_and_resumes_from_the_last_whole_checkpoint(example, device, bits, tmp_path, capsys):
    options = ("--steps", 12, "--save-every", 6, "--lr", 0.02, "--accumulate", 2, *bits)
    unbroken, tokens = example(*options), torch.arange(1, 8)[None]
    assert unbroken(tokens, labels=tokens).loss < 1
    saved = torch.load(tmp_path / "out" / "checkpoint-6" / "optimizer.pt", weights_only=True)
    assert saved["param_groups"][0]["opforge_format"] == (2 if bits else 1)
    with pytest.raises(SystemExit):
        example(*options)
    assert "has reached --steps already" in capsys.readouterr().err

    (tmp_path / "out" / "checkpoint-12" / "trainer_state.json").unlink()
    assert_same(example(*options).state_dict(), unbroken.state_dict())
    output = capsys.readouterr()
    assert "checkpoint-6" in output.out
    assert "12/12" in output.err


@pytest.mark.needs(transformers="5", torch="2.4")
def test_every_kind_of_offload_gives_the_same_model(example, gpu, tmp_path, capsys):
    def train(*options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return example("--steps", 3, "--lr", 0.02, "--state-bits", 8, *options).state_dict()

    expected = train()
    assert "Offload: none. The" in capsys.readouterr().out
    for kind in ("state", "gradients", "parameters"):
        assert_same(train("--offload", kind), expected)


@pytest.mark.parametrize(
    ("card", "expected"), [(80, "none"), (48, "state"), (24, "gradients"), (11, "parameters"), (2, None)]
)
@pytest.mark.needs(transformers="5")
def test_the_fastest_mode_that_fits_a_7b_model_is_chosen_and_explained(card, expected):
    transformers, modes = pytest.importorskip("transformers"), runpy.run_path(str(ROOT / "examples" / "modes.py"))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.MistralConfig(), dtype=torch.bfloat16)
    estimates = modes["estimate"](model, 2048, 8, True)
    if expected:
        mode, reasons = modes["choose"](estimates, card * 2**30)
        assert (mode.name, reasons.count("too much")) == (expected, estimates.index(mode))
    else:
        with pytest.raises(ValueError, match=r"(?s)2\.0 GiB free.*parameters .* too much"):
            modes["choose"](estimates, card * 2**30)


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--length", 17), "takes 16 tokens at most"), (("--steps", 0), "above 0"), (("--batch", 99), "one batch needs")],
)
def test_bad_arguments_are_named(example, options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        example(*options)
    assert message in capsys.readouterr().err


def test_a_folder_with_no_model_is_named(example, tmp_path, capsys):
    shutil.rmtree(tmp_path / "model")
    (tmp_path / "model").mkdir()
    with pytest.raises(SystemExit, match="2"):
        example()
    assert "cannot load the model" in capsys.readouterr().err
