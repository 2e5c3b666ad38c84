"""Hugging Face models: training, LoRA, generating, saving, and the Trainer."""

import pytest
import torch
from support import gpus
from support.numerics import assert_same

import opforge
from opforge.optim import AdamW
from opforge.optim.offload.parameters import blocks

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.needs(transformers="5")

_SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 1}
CONFIGS = {
    "mistral": lambda: transformers.MistralConfig(**_LLAMA, attention_dropout=0.1),
    "gpt2": lambda: transformers.GPT2Config(**_SIZES, bos_token_id=1, eos_token_id=2),
    "mixtral": lambda: transformers.MixtralConfig(**_LLAMA, num_local_experts=3, num_experts_per_tok=2),
}


@pytest.fixture(autouse=True)
def _deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def new_model(name, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), dtype=dtype, attn_implementation="eager")


def train(model, gpu, autocast=False, **options):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses = AdamW(trained, lr=1e-2, max_grad_norm=0.5, state_bits=8, **options), []
    torch.manual_seed(1)
    for number in range(gpus.iterations(gpu)):
        for tokens in torch.randint(96, (2, 2, 12)).to(gpu.device):
            gpu.delay(number)
            with torch.autocast(gpu.device.type, torch.bfloat16, enabled=autocast):
                losses.append(model.train()(tokens, labels=tokens, use_cache=False).loss)
            losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    logits = model.eval().generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options).logits
    with torch.inference_mode():
        return losses, logits, model(tokens, logits_to_keep=1).logits, model.state_dict()


def compare(make, gpu, **options):
    expected = train(make().to(gpu.device), gpu, **options)
    model = opforge.offload_parameters(make(), gpu.device)
    assert model.device == gpu.device
    assert_same(train(model, gpu, **options, offload="cpu"), expected)
    return model


@pytest.mark.parametrize(
    ("name", "reentrant", "autocast"),
    [
        ("mistral", False, False),
        ("mistral", True, True),
        ("gpt2", True, False),
        ("gpt2", None, True),
        ("mixtral", False, False),
    ],
)
def test_training_generating_and_saving(name, reentrant, autocast, gpu, tmp_path):
    def make():
        model = new_model(name, torch.float32 if autocast else torch.bfloat16)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    model = compare(make, gpu, autocast=autocast)
    model.save_pretrained(tmp_path)
    loaded = opforge.offload_parameters(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), gpu.device)
    assert_same(loaded.state_dict(), model.state_dict())
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == (name == "gpt2")


def test_the_layers_are_the_blocks():
    assert [len(block) for block in blocks.split(new_model("mistral"), None)] == [1, 7, 7, 7, 7, 1]


@pytest.mark.parametrize("adds_later", [False, True])
def test_lora(gpu, adds_later, tmp_path):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(2)
        model.gradient_checkpointing_enable()
        return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear"))

    if adds_later:
        model = with_lora(opforge.offload_parameters(new_model("mistral"), gpu.device))
        assert_same(train(model, gpu, offload="cpu"), train(with_lora(new_model("mistral").to(gpu.device)), gpu))
    else:
        model = compare(lambda: with_lora(new_model("mistral")), gpu)
    model.save_pretrained(tmp_path)
    resident = peft.PeftModel.from_pretrained(new_model("mistral").to(gpu.device), tmp_path, torch_device="cpu")
    assert_same(model.merge_and_unload().state_dict(), resident.merge_and_unload().state_dict())


def test_the_trainer_trains_evaluates_and_resumes_without_moving_the_model(gpu, tmp_path):
    def run(folder, offloads, resume=None):
        model, options = new_model("mistral"), {"lr": 1e-2, "max_grad_norm": 0.5, "state_bits": 8}
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(96, (16, 12))]
        if offloads:
            opforge.offload_parameters(model, gpu.device)
        settings = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            max_grad_norm=0,
            use_cpu=gpu.device.type == "cpu",
            report_to=[],
        )
        optimizer = AdamW, options | {"offload": "cpu"} if offloads else options
        trainer = transformers.Trainer(model, settings, train_dataset=rows, optimizer_cls_and_kwargs=optimizer)
        trainer.train(resume_from_checkpoint=resume)
        loss = trainer.evaluate(rows)["eval_loss"]
        assert ("on the host" in repr(model.lm_head.weight)) == offloads
        return loss, model.state_dict()

    expected = run("resident", False)
    assert_same(run("offloaded", True), expected)
    for folder in ("offloaded", "resident"):
        assert_same(run("resumed", True, str(tmp_path / folder / "checkpoint-2")), expected)
