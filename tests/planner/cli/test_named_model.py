"""A model by name. A folder with a config stands for the hub, and a mock for its errors."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from planner import Plan
from tests.meter import Job, train

hf = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 200}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}


def answer(run, *words):
    status, said = run("named", *words, "--json", "--time-limit=1")
    assert status == 0, said
    return json.JSONDecoder().raw_decode(said)[0]


def test_its_plan_holds_on_the_real_model(run):
    config = hf.LlamaConfig(**SIZES, use_cache=False)
    config.save_pretrained("named")
    answer(run, "--budget=70%", "--length=256", "-o=plan.yaml")
    ids, plan = torch.randint(200, (1, 256)), Plan.load("plan.yaml")
    model = plan.apply(hf.LlamaForCausalLM(config))
    peak = train(Job(model, {"input_ids": ids, "labels": ids}, lambda output: output.loss)).peak
    assert 0.9 * plan.budget_bytes < peak <= plan.budget_bytes


@pytest.mark.slow
def test_adapters_on_four_bits_and_experts(run):
    pytest.importorskip("bitsandbytes")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    hf.Qwen3MoeConfig(**SIZES, **experts, dtype="bfloat16").save_pretrained("named")
    words = "--budget=100%", "--length=64", "--lora=4"
    plain, packed = (
        answer(run, *words, *more)["peak_breakdown"]["parameters"]
        for more in ([], ["--quantize=nf4"])
    )
    attention = 2 * 2 * (64 * 64 + 64 * 32)
    assert plain - packed == attention * (2 - 0.5)


@pytest.mark.slow
def test_the_longest_fits_and_a_longer_one_does_not(run):
    hf.LlamaConfig(**SIZES).save_pretrained("named")
    longest = answer(run, "--budget=4MB", "--longest", "--time-limit=1")["longest"]
    longer = "--budget=4MB", f"--length={longest + 64}", "--time-limit=1"
    status, said = run("named", *longer, "--report=page.html")
    assert 0 < longest < 1024 and status == 1 and "in bfloat16" in said
    assert "No plan fits in 4.00 MB" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("error", "said"),
    [
        ("RepositoryNotFoundError", "Check the spelling"),
        ("GatedRepoError", "is gated"),
        ("LocalEntryNotFoundError", "cannot be reached"),
    ],
)
def test_the_hubs_errors(run, error, said):
    kind = getattr(hub.errors, error)
    with mock.patch.object(hub, "hf_hub_download", side_effect=kind.__new__(kind)):
        status, text = run("some/model", "--budget=1GB")
    assert status == 2 and said in text


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never run here"),
        ({"model_type": "resnet"}, "no text model"),
        ({"model_type": "llama", "max_position_embeddings": 8}, "at most 8 tokens"),
        ("cut short", "cannot be used"),
    ],
)
def test_configs_that_cannot_be_planned(run, config, said):
    Path("named").mkdir()
    Path("named/config.json").write_text(json.dumps(config)[: 5 if config == "cut short" else None])
    Path("named/own.py").write_text("open('ran', 'w')")
    status, text = run("named", "--budget=1GB", "--length=9")
    assert status == 2 and said in text and not Path("ran").exists()


def test_a_model_file_takes_no_length(run):
    status, said = run("model.py", "--budget=1GB", "--length=9")
    assert status == 2 and "--length is for a model by name" in said
