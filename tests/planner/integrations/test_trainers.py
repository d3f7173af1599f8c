"""transformers' Trainer, Accelerate, PEFT and Lightning, against their own unplanned runs."""

import copy
import itertools
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

from planner import (
    BudgetError,
    PlannerError,
    lightning_callback,
    plan_accelerate,
    plan_trainer,
)
from planner.integrations.batches import largest_batch
from tests import models
from tests.meter import Run, allocator_peak, assert_same, seed, state_of, states_in

hf = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_accelerate")]

# The first batch is short and needs no padding. The longest example comes last.
LENGTHS = [12] * 4 + [70, 20, 64, 33, 40, 41, 90, 8, 50, 50, 17, 112]


def examples():
    generator = torch.Generator().manual_seed(0)
    rows = (torch.randint(1, 128, (n,), generator=generator).tolist() for n in LENGTHS)
    return [{"input_ids": row, "source": "a column that the model does not take"} for row in rows]


def pad(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}


def pad_selected(rows):
    assert all(row.keys() == {"input_ids"} for row in rows)
    return pad(rows)


def gpt2(lora=False):
    seed(0)
    config = hf.GPT2Config(n_layer=2, n_embd=48, n_head=4, vocab_size=128, n_positions=128)
    model = hf.GPT2LMHeadModel(config)
    if lora:
        peft = pytest.importorskip("peft")
        settings = {"task_type": "CAUSAL_LM", "lora_dropout": 0.1, "fan_in_fan_out": True}
        model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    return model.train()


def metered(model, work):
    """The weights are made anew first: trainers may replace them, and older blocks go unseen."""
    weights = [(tensor, tensor.data) for tensor in (*model.parameters(), *model.buffers())]

    def on_copies():
        for tensor, original in weights:
            tensor.data = original.clone()
        work()

    return Run(allocator_peak(on_copies), state_of(model))


def assert_holds(plan, run, plain, accuracy=1.1):
    assert_same(run.results, plain.results)
    peaks = run.peak, plan.predicted_peak_bytes, plain.peak
    assert run.peak <= plan.budget_bytes < 0.8 * plain.peak, peaks
    assert plan.predicted_peak_bytes <= accuracy * run.peak, peaks


def trainer_for(folder, lora=False, kind=hf.Trainer, data=None, **settings):
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "logging_steps": 1}
    defaults |= {"train_sampling_strategy": "sequential", "save_strategy": "no", "use_cpu": True}
    arguments = hf.TrainingArguments(folder, disable_tqdm=True, **defaults | settings)
    return kind(gpt2(lora), arguments, pad_selected, data or examples(), examples()[:4])


def run_trainer(trainer, **options):
    run = metered(trainer.model, lambda: trainer.train(**options))
    history = trainer.state.log_history
    run.results["log"] = [[entry.get(key) for key in ("loss", "eval_loss")] for entry in history]
    return run


class TwoPasses(hf.Trainer):
    """Its loss calls the model twice, and counts its own calls."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.calls = getattr(self, "calls", 0) + 1
        first, second = model(**inputs), model(**inputs)
        return first.loss + self.calls * F.mse_loss(first.logits, second.logits)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bf16": True, "gradient_accumulation_steps": 2, "optim": "adafactor"},
        {"lora": True, "label_smoothing_factor": 0.1},
        {"kind": TwoPasses},
    ],
    ids=["defaults", "bf16 with accumulation", "lora", "own loss"],
)
def test_trainer(tmp_path, settings):
    plain, trainer = (
        run_trainer(trainer_for(tmp_path, **settings)),
        trainer_for(tmp_path, **settings),
    )
    planner = plan_trainer(trainer, "60%")
    run = run_trainer(trainer)
    assert_holds(planner.plan, run, plain)
    assumed = planner.plan.assumptions
    assert "[4x112]" in assumed.inputs[0]
    assert assumed.grad_accumulation == ("gradient_accumulation_steps" in settings)
    assert assumed.optimizer == ("Adafactor" if "optim" in settings else "AdamW")


def test_trainer_evaluates_saves_resumes_and_generates_as_before(tmp_path):
    def story(folder, budget):
        told = []
        for resumed in None, str(folder / "checkpoint-2"):
            often = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
            trainer = trainer_for(folder, save_strategy="steps", **often)
            planner = budget and plan_trainer(trainer, budget)
            told.append(run_trainer(trainer, resume_from_checkpoint=resumed).results)
            assert not planner or planner.plan.predicted_overhead > 0
        trainer.model.save_pretrained(folder / "saved")
        prompt = torch.tensor([[5, 6, 7]])
        text = trainer.model.eval().generate(prompt, max_new_tokens=5, pad_token_id=0)
        return [*told, text, (folder / "saved/model.safetensors").read_bytes()]

    assert_same(story(tmp_path / "planned", "60%"), story(tmp_path / "plain", None))


def test_trainer_that_compiles(tmp_path):
    def run(budget):
        trainer = trainer_for(tmp_path, data=examples()[-1:] * 8, torch_compile=True, max_steps=2)
        if budget:
            plan_trainer(trainer, budget)
        return run_trainer(trainer)

    torch.compiler.reset()
    run(None)  # Compiling allocates too.
    plain = run(None)
    planned = run(budget := int(0.75 * plain.peak))
    assert_same(planned.results, plain.results)
    assert planned.peak <= budget


class Stream(IterableDataset):
    def __iter__(self):
        return iter(examples())


def test_trainer_on_a_stream_has_a_plan_for_each_length(tmp_path):
    plain = run_trainer(trainer_for(tmp_path, data=Stream(), max_steps=4))
    trainer = trainer_for(tmp_path, data=Stream(), max_steps=4)
    planner = plan_trainer(trainer, plain.peak * 6 // 10)
    run = run_trainer(trainer)
    assert_holds(planner.plan, run, plain, accuracy=1.2)  # It has room for longer texts.
    assert planner.plans[0].predicted_overhead == 0 < planner.plan.predicted_overhead


def test_trainer_plans_for_its_longest_texts_in_the_first_step(tmp_path):
    plain, trainer = run_trainer(trainer_for(tmp_path)), trainer_for(tmp_path)
    planner = plan_trainer(trainer, plain.peak * 6 // 10)
    run = run_trainer(trainer)
    assert_holds(planner.plan, run, plain)
    assert len(planner.plans) == 1


def test_a_text_that_never_comes_does_not_get_a_budget_refused(tmp_path):
    plain = run_trainer(trainer_for(tmp_path, max_steps=1))
    plan_trainer(trainer := trainer_for(tmp_path, max_steps=1), budget := int(1.3 * plain.peak))
    run = run_trainer(trainer)
    assert_same(run.results, plain.results)
    assert run.peak <= budget


def test_trainer_refuses_before_it_changes_anything(tmp_path):
    trainer = trainer_for(tmp_path)
    with pytest.raises(PlannerError, match="no option pins"):
        plan_trainer(trainer, "1GB", pins={})
    with pytest.raises(PlannerError, match="needs a transformers Trainer"):
        plan_trainer(trainer.model, "1GB")
    plan_trainer(trainer, "1MB")
    with pytest.raises(BudgetError):
        trainer.train()
    assert_same(trainer.model.state_dict(), gpt2().state_dict())


def as_launched(rank):
    """The environment that torchrun gives a rank."""
    names = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2}
    names |= {"LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    names["TORCHELASTIC_RUN_ID"] = "test"
    return mock.patch.dict(os.environ, {name: str(value) for name, value in names.items()})


def trainer_under_ddp(rank, folder):
    settings = {"gradient_accumulation_steps": 2, "num_train_epochs": 2}
    with as_launched(rank):
        plain = run_trainer(trainer_for(folder, **settings))
        trainer = trainer_for(folder, **settings)
        planner = plan_trainer(trainer, "60%")
        run = run_trainer(trainer)
    assert "buckets" in planner.plan.assumptions.ddp
    # Only the rank that gets the longest example comes near the peak.
    assert_same(run.results, plain.results)
    return run.peak / planner.plan.budget_bytes


def test_trainer_under_ddp(on_two_ranks, tmp_path):
    assert 0.9 <= max(on_two_ranks(trainer_under_ddp, tmp_path)) <= 1


@pytest.mark.parametrize(("precision", "offload_states"), [("no", True), ("bf16", False)])
def test_accelerate(precision, offload_states, tmp_path):
    options = {"offload_states": True, "offload_dir": tmp_path} if offload_states else {}

    def loop(budget):
        accelerator = accelerate.Accelerator(
            mixed_precision=precision, gradient_accumulation_steps=2, cpu=True
        )
        model, loader = gpt2(), DataLoader(examples(), 4, collate_fn=pad)
        prepared = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
        plan = budget and plan_accelerate(accelerator, *prepared, budget, time_limit=3, **options)
        model, optimizer, loader = prepared

        def work():
            for batch in itertools.chain(loader, loader):
                with accelerator.accumulate(model):
                    output = model(**batch)
                    accelerator.backward(output.loss)
                    optimizer.step()
                    optimizer.zero_grad()

        return plan, metered(model, work)

    assert_holds(*loop("60%"), loop(None)[1])


def test_a_plan_survives_accelerates_wrapping_of_the_forward():
    job = models.mlp()
    with torch.autocast("cpu", torch.bfloat16):
        plan = job.plan("60%")
    model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(plan.apply(job.model))
    assert allocator_peak(lambda: job.loss_fn(model(job.batch)).backward()) <= plan.budget_bytes


def test_the_largest_batch_is_longest_in_each_field_and_padded():
    data = [{"source": [1] * 5, "target": [1] * 5}] * 3000
    data[1200], data[2001] = {"source": [1] * 9, "target": []}, {"source": [], "target": [1] * 8}
    generator = torch.Generator()
    state = generator.get_state()

    def collate(rows):
        torch.rand(1, generator=generator)
        return [(len(row["source"]), len(row["target"])) for row in rows]

    rows = largest_batch(DataLoader(data, 4, collate_fn=collate))
    assert len(rows) == 4 and {(9, 0), (0, 8)} <= set(rows)
    assert torch.equal(generator.get_state(), state)


def lightning_module():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.losses = gpt2(), []

        def training_step(self, batch, batch_idx):
            loss = self.network(**batch).loss
            self.log("loss", loss, on_epoch=True, batch_size=4)
            self.losses.append(loss.detach())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    return Module()


def fit(callbacks, module=None, data=None, **settings):
    module, lightning = module or lightning_module(), pytest.importorskip("lightning")
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "logger"], False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=callbacks,
        **{"gradient_clip_val": 1} | quiet | settings,
    )
    loader = DataLoader(data or examples(), 4, collate_fn=pad)
    run = metered(module, lambda: trainer.fit(module, loader))
    run.results.update(losses=module.losses, logged=dict(trainer.logged_metrics))
    assert not {"training_step", "log"} & vars(module).keys()
    return run


@pytest.mark.parametrize(
    "settings", [{}, {"precision": "bf16-mixed", "accumulate_grad_batches": 2}], ids=str
)
def test_lightning(settings):
    pytest.importorskip("lightning")
    callback = copy.deepcopy(lightning_callback("60%"))
    run = fit([callback], **settings)
    assert_holds(callback.plan, run, fit([], **settings))
    assumed = callback.plan.assumptions
    assert assumed.optimizer == "SGD" and assumed.autocast == ("bfloat16" if settings else None)


def test_lightning_with_offloaded_states(tmp_path):
    pytest.importorskip("lightning")
    callback = lightning_callback("min", offload_states=True, offload_dir=tmp_path)
    run = fit([callback], data=examples()[-8:])
    assert_holds(callback.plan, run, fit([], data=examples()[-8:]), 1.2)
    assert {d.action for d in states_in(callback.plan)} == {"offload"}


def test_trainer_with_offloaded_states(tmp_path):
    plain, trainer = run_trainer(trainer_for(tmp_path)), trainer_for(tmp_path)
    planner = plan_trainer(trainer, "min", offload_states=True, offload_dir=tmp_path)
    run = run_trainer(trainer)
    assert_holds(planner.plan, run, plain, 1.2)
    assert (
        sum(d.action == "offload" for d in states_in(planner.plan))
        > len(states_in(planner.plan)) / 2
    )


def lightning_under_ddp(rank):
    callback, settings = lightning_callback("60%"), {"strategy": "ddp", "devices": 2}
    with as_launched(rank):
        run, plain = (fit(callbacks, **settings) for callbacks in ([callback], []))
    assert "buckets" in callback.plan.assumptions.ddp
    assert_same(run.results, plain.results)
    return run.peak / callback.plan.budget_bytes


def test_lightning_under_ddp(on_two_ranks):
    pytest.importorskip("lightning")
    assert 0.9 <= max(on_two_ranks(lightning_under_ddp)) <= 1


def optimizing_by_hand():
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(loss := self.network(**batch).loss)
        self.clip_gradients(optimizer, 1, "norm")
        optimizer.step()
        optimizer.zero_grad()
        self.losses.append((loss.item(), self.global_step))

    module = lightning_module()
    type(module).training_step, module.automatic_optimization = training_step, False
    return module


def lightning_by_hand(rank=None):
    callback, settings = lightning_callback("60%"), {"gradient_clip_val": None}
    settings |= {} if rank is None else {"strategy": "ddp", "devices": 2}
    with nullcontext() if rank is None else as_launched(rank):
        run, plain = (fit(each, optimizing_by_hand(), **settings) for each in ([callback], []))
    assert_same(run.results, plain.results)
    assert run.peak <= callback.plan.budget_bytes < 0.7 * plain.peak


def test_lightning_with_manual_optimization(on_two_ranks):
    pytest.importorskip("lightning")
    lightning_by_hand()
    on_two_ranks(lightning_by_hand)


def test_lightning_refuses_a_step_that_loads_its_own_batches():
    with pytest.raises(PlannerError, match="loads batches itself"):
        lightning_callback("60%").on_train_batch_start(None, lightning_module(), iter([]), 0)


def test_lightnings_validation_is_in_the_budget():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8))

        def training_step(self, batch, index):
            return self.net(batch).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit(budget):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=1, callbacks=[lightning_callback(budget)], **quiet)
        loaders = (DataLoader([torch.ones(rows, 8)], None) for rows in (8, 4096))
        return allocator_peak(lambda: trainer.fit(Module(), *loaders))

    with pytest.raises(BudgetError, match=r"evaluation .* batch size of its loader") as refusal:
        fit("2MB")
    least = refusal.value.min_budget_bytes
    assert 0.9 * least < fit(least) <= least


def test_a_budget_in_bytes_does_not_read_ahead_in_a_dataset_with_code_of_its_own(tmp_path):
    class Logged(torch.utils.data.Dataset):
        def __len__(self):
            return len(LENGTHS)

        def __getitem__(self, index):
            os.write(log.fileno(), b".")
            return examples()[index]

    with open(tmp_path / "log", "wb") as log:
        plan_trainer(trainer := trainer_for(tmp_path, data=Logged()), "1GB")
        trainer.train()
    assert (tmp_path / "log").stat().st_size == len(LENGTHS)
