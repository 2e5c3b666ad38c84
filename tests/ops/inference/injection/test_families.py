"""Injected models against plain transformers, through the real DeepSpeed."""

import copy

import pytest
import torch
from support.injection import (
    DECODERS,
    ENCODERS,
    STEPS,
    assert_generates_alike,
    assert_logits,
    batch,
    generated,
    inject,
    make,
    step,
)
from support.layers import assert_near

pytestmark = pytest.mark.deepspeed


@pytest.mark.parametrize("name", DECODERS)
def test_decoders_generate_what_transformers_does(replays, name):
    ours, reference = inject(make(name))
    assert_generates_alike(ours, reference, *batch([9, 4, 1]))
    assert len(replays) == 6
    for lengths in ([3, 8, 2], [10, 1, 6], [7, 7, 7], [7], [2], [4]):
        assert_generates_alike(ours, reference, *batch(lengths), 3)
    assert len(replays.prompts) >= 2


@pytest.mark.parametrize("name", DECODERS)
def test_the_config_that_would_be_saved_is_unchanged(accelerator, name):
    ours, reference = inject(make(name))
    assert ours.config.to_dict() == reference.config.to_dict()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["gpt2", "gpt-j", "bloom", "llama-grouped"])
def test_16_bit_models(replays, name, dtype):
    from deepspeed.accelerator import get_accelerator

    if dtype not in getattr(get_accelerator(), "supported_dtypes", lambda: [dtype])():
        pytest.skip(f"DeepSpeed does not offer {dtype} here")
    ours, reference = inject(make(name), dtype)
    ids, past = batch([12, 12])[0], None
    for start, end in [(0, 8), (8, 9), (9, 10), (10, 11), (11, 12)]:
        logits, past = step(ours, ids[:, start:end], past)
        assert_logits(logits.to(dtype), reference, ids[:, :end])
    assert len(replays) == 3


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("name", [*ENCODERS, "gpt2", "llama", "opt"])
def test_every_hidden_state_with_padding_on_the_right(replays, name, attention):
    ours, reference = inject(make(name, **{"attn_implementation": attention} if attention else {}))
    options = {"output_hidden_states": True} | ({"use_cache": False} if name in DECODERS else {})
    for ids, mask in (batch(lengths, "right") for lengths in ([6, 6], [3, 3], [2, 2], [9, 5], [1, 7], [4, 3])):
        found, exact = (
            model(ids.to(model.device), attention_mask=mask.to(model.device), **options).hidden_states
            for model in (ours, reference)
        )
        assert len(found) == 3
        found, exact = (torch.stack(each).cpu()[:, mask.bool()] for each in (found, exact))
        assert_near(dict(enumerate(found)), dict(enumerate(exact.double())), STEPS)
    assert len(replays.prompts) >= 2


@pytest.mark.parametrize("name", ["llama", "gpt-j", "bloom"])
@pytest.mark.needs(deepspeed="0.12")
def test_weights_that_deepspeed_loads_into_an_empty_model(accelerator, tmp_path, name):
    import deepspeed

    reference = make(name)
    torch.save(reference.state_dict(), tmp_path / "0.bin")
    empty = copy.deepcopy(reference)
    for module in empty.modules():
        for key, param in module.named_parameters(recurse=False):
            setattr(module, key, torch.nn.Parameter(param.to("meta"), requires_grad=False))
    files = {"type": "BLOOM", "checkpoints": [str(tmp_path / "0.bin")], "version": 1.0}
    ours = deepspeed.init_inference(
        empty, dtype=torch.float32, replace_with_kernel_inject=True, checkpoint=files
    ).module
    ids = batch([7])[0]
    found = ours.base_model(ids.to(accelerator))[0]
    assert_near({name: found}, {name: reference.base_model(ids)[0].double()}, STEPS)


@pytest.mark.gpu
@pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)
def test_an_encoder_inside_deepspeeds_own_graph(accelerator):
    import deepspeed

    reference = make("bert")
    options = {"dtype": torch.float32, "replace_with_kernel_inject": True}
    engine = deepspeed.init_inference(copy.deepcopy(reference), enable_cuda_graph=True, **options)
    for ids in (batch([7, 7])[0] for _ in range(3)):
        assert_near({"last": engine(ids.cuda())[0]}, {"last": reference(ids)[0].double()}, STEPS)


def test_scores_far_from_zero_do_not_unmask_a_key(replays):
    """Pythia's smaller models have such scores. Here a key bias moves all of a head's by up to a million."""
    model = make("gpt2")
    for block in model.transformer.h:
        block.attn.c_attn.weight[:, :128] = 0
        block.attn.c_attn.bias[:128] = torch.tensor([512.0] * 64 + [-512.0] * 64)
    assert_generates_alike(*inject(model), *batch([9, 4]))
    assert replays


def test_hidden_states_of_a_model_that_gave_them_before(accelerator):
    model, ids = make("llama"), batch([5])[0]
    model(ids, output_hidden_states=True)
    assert len(inject(model)[0](ids.to(accelerator), output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("gpt2", {"add_cross_attention": True}, "GPT2Block with cross-attention"),
        ("llama", {"hidden_act": "mish"}, "the activation Mish"),
        ("llama", {"attention_bias": True}, "LlamaDecoderLayer with biases"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
        ("bert", {"is_decoder": True}, "BertLayer with is_decoder"),
    ],
)
def test_what_a_policy_would_drop_is_refused_before_a_weight_changes(accelerator, name, options, cause):
    model = make(name, **options)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(NotImplementedError, match=cause):
        inject(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.needs(torch="2.2")
def test_arguments_that_cannot_be_served_are_refused(accelerator, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    ours, _ = inject(make("llama", attn_implementation="eager"))
    ids = batch([5])[0].to(accelerator)
    with pytest.raises(NotImplementedError, match="does not support output_attentions"):
        ours(ids, output_attentions=True)
    with pytest.raises(NotImplementedError, match="not with this StaticCache"):
        generated(ours, ids, cache_implementation="static")


def test_a_family_without_an_adapter_is_warned_about(accelerator, monkeypatch, caplog):
    from opforge.ops.inference.injection import families

    monkeypatch.delitem(families._FAMILIES, "gpt_neo.GPTNeoBlock")
    inject(make("gpt-neo"))
    assert caplog.text.count("has not checked DeepSpeed's kernel injection of GPTNeoBlock") == 1


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("accelerator", ["cpu"], indirect=True)
def test_a_pretrained_gpt2(replays):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2", padding_side="left", pad_token="<|endoftext|>")
    ours, reference = inject(transformers.AutoModelForCausalLM.from_pretrained("gpt2").requires_grad_(False))
    texts = tokenizer(["A compiler turns", "The weather in the mountains is often"], padding=True, return_tensors="pt")
    assert_generates_alike(ours, reference, texts.input_ids, texts.attention_mask, 20)
    assert replays
