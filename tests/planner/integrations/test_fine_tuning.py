"""bitsandbytes and TRL, against their own unplanned runs."""

import pytest
import torch

from planner import plan_trainer
from tests.meter import Job, assert_same, seed, train
from tests.planner.adaptive.test_loops import stepping_in_hooks
from tests.planner.integrations.test_trainers import examples, pad, run_trainer

hf = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_accelerate")]

QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
QUIET |= {"max_steps": 2, "per_device_train_batch_size": 4}


def llama():
    seed(0)
    sizes = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 192}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=128))


def planned_and_plain(build, budget):
    plain, trainer = run_trainer(build()), build()
    planner = plan_trainer(trainer, budget)
    run = run_trainer(trainer)
    assert_same(run.results, plain.results)
    assert run.peak <= planner.plan.budget_bytes
    return planner.plan, run.peak / plain.peak


@pytest.mark.parametrize("optim", ["adamw_bnb_8bit", "paged_adamw_8bit"])
def test_an_eight_bit_optimizer(tmp_path, optim):
    pytest.importorskip("bitsandbytes")
    arguments = hf.TrainingArguments(tmp_path, optim=optim, **QUIET)
    planned_and_plain(lambda: hf.Trainer(llama(), arguments, pad, examples()[:4] * 2), "100%")


def test_qlora_goes_below_its_own_checkpointing(tmp_path):
    _, peft = map(pytest.importorskip, ["bitsandbytes", "peft"])
    llama().save_pretrained(tmp_path)

    def build():
        seed(0)
        packing = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=packing, device_map="cpu"
        )
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        )
        arguments = hf.TrainingArguments(tmp_path, gradient_checkpointing=True, **QUIET)
        return hf.Trainer(model, arguments, pad, examples()[-4:] * 2)

    plan, share = planned_and_plain(build, "min")
    assert share < 1 and "replaces gradient checkpointing" in " ".join(str(plan).split())


def test_checkpointing_that_updates_a_buffer_twice_stays():
    def build():
        model, ids = llama(), torch.randint(128, (2, 16))
        model.model.layers[0].input_layernorm = torch.nn.BatchNorm1d(16)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return Job(model.train(), {"input_ids": ids, "labels": ids}, lambda output: output.loss)

    job = build()
    job.plan("100%").apply(job.model)
    assert_same(train(job).results, train(build()).results)


def test_a_model_that_returns_logits_and_loss_needs_no_loss_fn():
    class Classifier(torch.nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits, torch.nn.functional.cross_entropy(logits, x[:, 0].long())

    job = Job(Classifier(8, 500), torch.rand(1000, 8), None)
    plan = job.plan("min")
    job.loss_fn = lambda output: output[1]
    plan.apply(job.model)
    assert 0.97 * plan.budget_bytes < train(job).peak <= plan.budget_bytes
    assert "returns no loss" not in str(plan)


def detr():
    seed(0)
    backbone = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [16, 32]}
    backbone |= {"depths": [1, 1], "out_features": ["stage2"]}
    stacks = {f"{side}coder_{size}": 2 for side in ("en", "de") for size in ("layers", "ffn_dim")}
    config = hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=50, **stacks)
    return hf.DetrForObjectDetection(config)


def scene(boxes):
    labels = {"class_labels": torch.ones(boxes).long(), "boxes": torch.rand(boxes, 4) / 2 + 0.1}
    return {"pixel_values": torch.randn(3, 64, 64), "labels": labels}


def scenes(rows):
    pixels = torch.stack([row["pixel_values"] for row in rows])
    return {"pixel_values": pixels, "labels": [row["labels"] for row in rows]}


def test_a_detector_whose_loss_reads_values_is_planned_again_within_the_least_budget(tmp_path):
    pytest.importorskip("scipy")

    def build():
        arguments = hf.TrainingArguments(tmp_path, **QUIET | {"max_steps": 3})
        return hf.Trainer(detr(), arguments, scenes, [scene(1 + n % 5) for n in range(12)])

    planned_and_plain(build, "min")


def test_a_layer_wise_optimizer_that_the_trainer_hides(tmp_path):
    def build():
        model = llama()
        stepping_in_hooks(model.parameters())
        idle = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
        arguments = hf.TrainingArguments(tmp_path, **QUIET)
        return hf.Trainer(model, arguments, pad, examples()[-4:] * 2, optimizers=(idle, None))

    planned_and_plain(build, "70%")
