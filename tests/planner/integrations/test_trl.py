"""TRL's trainers with their defaults, and what they do outside the step."""

import pytest
import torch
from torch import nn

from planner import BudgetError, plan_trainer
from tests.meter import assert_same, seed
from tests.planner.integrations.test_fine_tuning import QUIET, hf, llama
from tests.planner.integrations.test_trainers import metered, trainer_for

trl, datasets, tokenizers = map(pytest.importorskip, ["trl", "datasets", "tokenizers"])
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_accelerate")]

GENERATING = "GRPO", "RLOO", "Distillation"


def tokenizer():
    vocabulary = {"<end>": 0, "a": 1, "b": 2} | {f"w{n}": n for n in range(3, 128)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def rows_for(kind):
    pairs = [{"prompt": "a b " * n, "chosen": "b " * 40, "rejected": "a " * 30} for n in (5, 20)]
    if kind in GENERATING:
        return [{"prompt": "a b " * 40}, {"prompt": "b a " * 40}] * 32
    if kind == "KTO":
        own = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs] * 4
        return [row | {"label": bool(number % 2)} for number, row in enumerate(own)]
    return (
        [{"text": row["prompt"] + row["chosen"]} for row in pairs] if kind == "SFT" else pairs
    ) * 4


def judge():
    (config := llama().config).num_labels, config.pad_token_id = 1, 0
    return hf.LlamaForSequenceClassification(config)


def trainer_of(kind, folder, **settings):
    given = {
        "train_dataset": datasets.Dataset.from_list(rows_for(kind)),
        "processing_class": tokenizer(),
    }
    models = [judge()] if kind == "Reward" else [llama()] if kind == "SFT" else [llama(), llama()]
    if kind in GENERATING:
        settings = {"max_completion_length": 4} | settings
    if kind == "RLOO":  # It loads its reference model by name.
        models[0].save_pretrained(folder)
        models[0].config._name_or_path = str(folder)
    if kind in ("GRPO", "RLOO"):
        models[1], given["reward_processing_classes"] = judge(), tokenizer()
        settings = {"num_generations": 2} | settings
    arguments = getattr(trl, f"{kind}Config")(folder, **QUIET | settings)
    return getattr(trl, f"{kind}Trainer")(*models, args=arguments, **given)


def trained(trainer):
    others = (getattr(trainer, name, None) for name in ("ref_model", "teacher_model"))
    models = [trainer.model, *others, *getattr(trainer, "reward_funcs", ())]
    seed(1)
    return metered(nn.ModuleList(filter(None, models)), trainer.train)


def planned(build, budget, **options):
    planner = plan_trainer(trainer := build(), budget, **options)
    run = trained(trainer)
    assert run.peak <= planner.plan.budget_bytes
    return run, planner.plan


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "Reward", *GENERATING])
def test_each_trainer_with_each_kind_of_budget(tmp_path, kind):
    def build():
        return trainer_of(kind, tmp_path)

    plain, (run, least) = trained(build()), planned(build, "min")
    assert_same(run.results, plain.results)
    halfway = 50 + 50 * least.budget_bytes / least.baseline_peak_bytes
    run, plan = planned(build, f"{halfway:.2f}%")
    assert_same(run.results, plain.results)
    assert plan.layout.replaces_checkpointing and least.predicted_overhead > 0
    assert ("ref_model" in plan.layout.modules) == (kind in ("DPO", "KTO", "RLOO"))


def test_a_plan_takes_the_place_of_their_offload(tmp_path):
    def build():
        trainer = trainer_of("SFT", tmp_path, activation_checkpointing_kwargs={"offload": True})
        trainer.args.activation_offloading = True  # TRL cannot make its hooks without a card.
        trainer.maybe_activation_offload_context = torch.autograd.graph.save_on_cpu()
        return trainer

    plain = trained(trainer_of("SFT", tmp_path))
    run, plan = planned(build, plain.peak)
    assert_same(run.results, plain.results)
    assert plan.layout.replaces_checkpointing


def test_generation_that_does_not_fit_is_refused_and_each_way_out_works(tmp_path):
    def build(**settings):
        own = {"per_device_train_batch_size": 1, "steps_per_generation": 64, "bf16": False}
        return trainer_of("GRPO", tmp_path, gradient_accumulation_steps=64, **own | settings)

    plain = trained(build())
    with pytest.raises(BudgetError, match=r"generation .* lower steps_per_generation") as refusal:
        planned(build, budget := int(0.8 * plain.peak))
    run, plan = planned(build, refusal.value.min_budget_bytes)
    assert_same(run.results, plain.results)
    assert run.peak > 0.95 * plan.budget_bytes
    planned(lambda: build(steps_per_generation=4), budget)
    run, _ = planned(build, int(0.97 * plain.peak), offload_dir=tmp_path)  # Its state waits there.
    assert_same(run.results, plain.results)


def test_evaluation_that_does_not_fit_is_refused_and_each_way_out_works(tmp_path):
    def build(rows=64):
        trainer = trainer_for(tmp_path, eval_strategy="steps", per_device_eval_batch_size=rows)
        trainer.eval_dataset = trainer.train_dataset * 4
        return trainer

    plain = trained(build())
    with pytest.raises(BudgetError, match=r"evaluation .* per_device_eval_batch_size") as refusal:
        planned(build, budget := plain.peak // 2)
    planned(lambda: build(4), budget)
    for enough in "min", refusal.value.min_budget_bytes:
        assert_same(planned(build, enough)[0].results, plain.results)


class Encoder(nn.Module):
    """In evaluation it has a fused kernel, and a matmul that a dispatch mode would change."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.register_buffer("mix", torch.randn(1, 50, 50))

    def forward(self, x, labels):
        return {"loss": (y := self.mix @ self.layer(x)).square().mean(), "logits": y}


def test_measured_evaluation_keeps_its_bits(tmp_path):
    def predictions(budget):
        seed(0)
        rows = [{"x": x, "labels": 0} for x in torch.randn(8, 50, 32)]
        trainer = hf.Trainer(Encoder(), hf.TrainingArguments(tmp_path, **QUIET), train_dataset=rows)
        if budget:
            plan_trainer(trainer, budget)
        return torch.from_numpy(trainer.predict(rows).predictions)

    assert torch.equal(predictions("1GB"), predictions(None))
