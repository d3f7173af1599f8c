"""Row-wise layers in tiles, against float64 and the real allocator."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from planner import BudgetError, Plan, PlannerError, within
from tests.meter import Job, assert_same, mean_square, seed, states_in, train

ROWS, WORDS = 1024, 2000
LOGITS_BYTES = 4 * ROWS * WORDS


def language_model(kind="Llama", **sizes):
    seed(0)
    sizes = sizes or {"intermediate_size": 1024, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        num_hidden_layers=2, hidden_size=16, vocab_size=WORDS, use_cache=False, **sizes
    )
    ids = torch.randint(WORDS, (16, ROWS // 16))
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    return Job(model, {"input_ids": ids, "labels": ids}, lambda out: out.loss)


def gradients(job):
    seed(1)
    job.model.zero_grad()
    job.loss_fn(job.forward()).backward()
    found = [p.grad for p in job.model.parameters() if p.requires_grad]
    assert all(type(each) is torch.Tensor for each in found)
    return torch.cat([each.flatten() for each in found]).double()


def tiled_in(plan):
    return {d.module.rpartition(".")[2] for d in plan.decisions if "tile_rows" in d.details}


def assert_close(job, plan, error=1e-5):
    expected = gradients(job)
    plan.apply(job.model)
    assert (gradients(job) - expected).norm() <= error * expected.norm()


@pytest.fixture(scope="module")
def plan():
    return language_model().plan(int(0.7 * LOGITS_BYTES), exact=False)


def test_a_language_model_trains_in_less_than_its_logits(plan):
    job = language_model()
    assert {"lm_head", "mlp"} <= tiled_in(plan) and "tiles for" in str(plan)
    assert_close(job, plan)
    assert train(job).peak <= plan.predicted_peak_bytes <= 0.7 * LOGITS_BYTES


def test_each_weight_gets_its_gradient_once(plan):
    job, seen = language_model(), []
    for name, weight in job.model.named_parameters():
        weight.register_hook(lambda grad, name=name: seen.append((name, type(grad))))
    plan.apply(job.model)
    gradients(job)
    assert sorted(seen) == sorted((name, torch.Tensor) for name, _ in job.model.named_parameters())


def test_returned_logits_are_made_when_they_are_read(plan):
    job = language_model()
    expected = job.forward().logits
    plan.apply(job.model)
    read, unread = job.forward(), job.forward()
    read.loss.backward()
    assert torch.allclose(read.logits, expected, atol=1e-6)
    assert torch.equal(read.logits.argmax(-1), torch.tensor(read.logits.tolist()).argmax(-1))
    job.model.lm_head.weight.data[3] += 1
    with pytest.raises(PlannerError, match="Read it before the optimizer steps"):
        unread.logits.tolist()


def test_a_plan_with_tiles_is_saved_loaded_and_edited(plan, tmp_path):
    plan.save(path := tmp_path / "plan.yaml")
    assert Plan.load(path) == plan
    text = path.read_text()
    path.write_text(text.replace("tile_rows: ", "tile_rows: 1"))
    assert Plan.load(path).predicted_peak_bytes is None
    assert_close(language_model(), Plan.load(path))
    path.write_text(text.replace("exact: false", "exact: true"))
    with pytest.raises(PlannerError, match="is tiled, which changes rounding"):
        Plan.load(path).apply(language_model().model)


def test_tiles_are_only_used_on_request_and_where_they_help():
    with pytest.raises(BudgetError, match=r"With exact=False \(--inexact\), .* is enough"):
        language_model().plan(int(0.7 * LOGITS_BYTES))
    assert not tiled_in(language_model().plan("100%", exact=False))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_worse(dtype):
    truth, job = language_model(), language_model()
    truth.model.to(dtype).double(), job.model.to(dtype)
    truth, theirs = gradients(truth), gradients(job)
    job.plan("min", exact=False).apply(job.model)
    assert (gradients(job) - truth).norm() <= 1.3 * (theirs - truth).norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("GPT2", {"n_head": 2, "n_inner": 1024}),
        ("Phi3", {"num_attention_heads": 2, "intermediate_size": 512, "pad_token_id": 0}),
        ("Gemma2", {"num_attention_heads": 4, "head_dim": 4, "intermediate_size": 1024}),
    ],
)
def test_dropout_fused_gates_and_soft_caps(kind, sizes):
    job = language_model(kind, **sizes)
    plan = job.plan("min", exact=False)
    assert {"lm_head", "mlp"} <= tiled_in(plan)
    assert_close(job, plan)
    assert train(job).peak <= plan.budget_bytes < LOGITS_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["autocast", "LoRA", "4-bit", "states"])
def test_other_kinds_of_weights(kind, tmp_path):
    job, options = language_model(), {}
    if kind == "4-bit":
        bnb = pytest.importorskip("bitsandbytes")
        for mlp in (layer.mlp for layer in job.model.model.layers):
            for name in ("gate_proj", "up_proj", "down_proj"):
                sizes = getattr(mlp, name).weight.shape[::-1]
                setattr(mlp, name, bnb.nn.Linear4bit(*sizes, False, torch.float32).to("cpu"))
    if kind in ("LoRA", "4-bit"):
        peft = pytest.importorskip("peft")
        # At the default scale, random adapters amplify the unplanned rounding past the bound.
        config = peft.LoraConfig(
            r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
        )
        job.model = peft.get_peft_model(job.model, config)
    if kind == "states":
        options = {"offload_states": True, "offload_dir": tmp_path}
    dtype = torch.bfloat16 if kind == "autocast" else None
    with torch.autocast("cpu", enabled=bool(dtype)):
        plan = job.plan("min", exact=False, **options)
        assert {"lm_head", "mlp"} <= tiled_in(plan)
        assert_close(job, plan, 0.01 if dtype else 1e-5)
    on_disk = sum(
        d.size_bytes
        for d in states_in(plan)
        if d.node.endswith("weights") and d.action == "offload"
    )
    assert train(job, autocast=dtype).peak - on_disk <= plan.budget_bytes < 0.7 * LOGITS_BYTES


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.up, self.down, self.mix = nn.Linear(8, 512), nn.Linear(512, 8), mix

    def forward(self, x):
        return x + self.down(self.mix(F.gelu(self.up(x))))


MIXES = {
    "nothing": (lambda h: h, True),
    "the row count": (lambda h: h * (ROWS / len(h)), True),
    "the position": (lambda h: h * torch.arange(len(h))[:, None], True),
    "a norm": (lambda h: F.layer_norm(h, (512,)), True),
    "a mean over rows": (lambda h: h - h.mean(0), False),
    "a shift": (lambda h: h + h.roll(1, 0), False),
    "a running sum": (lambda h: h.cumsum(0) / ROWS, False),
    "dropout": (lambda h: F.dropout(h, 0.5), False),
}


@pytest.mark.parametrize("name", MIXES)
def test_code_that_mixes_rows_or_draws_is_left_whole(name):
    seed(0)
    mix, is_tiled = MIXES[name]
    job = Job(nn.Sequential(Mixing(mix), Mixing(mix)), torch.randn(ROWS, 8), mean_square)
    plan = job.plan("min", exact=False)
    assert bool(tiled_in(plan)) == is_tiled
    assert_close(job, plan)
    assert train(job).peak <= plan.budget_bytes


@pytest.mark.filterwarnings("ignore::planner.PlanWarning")
def test_a_tiled_module_that_takes_another_path_is_still_right():
    seed(0)
    job = Job(nn.Sequential(Mixing(F.relu), Mixing(F.relu)), torch.randn(ROWS, 8), mean_square)
    plan = job.plan("min", exact=False)
    for mix, _ in MIXES.values():
        job.model[0].mix = mix
        assert_close(job, plan)
        plan.remove(job.model)


def test_a_head_in_tiles_under_shifted_log_probabilities():
    def losses(wrap):
        head = copy.deepcopy(first)

        @wrap
        def loss_of(x, ids):
            logits = F.linear(x, head.weight)[:, :-1] / 0.7
            return logits.log_softmax(-1).gather(2, ids[:, 1:, None]).mean()

        loss_of(x, ids).backward()
        return head.weight.grad, getattr(loss_of, "plan", None)

    seed(0)
    first = nn.Linear(8, WORDS, bias=False)
    x, ids = torch.randn(4, ROWS // 4, 8), torch.randint(WORDS, (4, ROWS // 4))
    (expected, _), (got, plan) = losses(lambda f: f), losses(within(LOGITS_BYTES // 2, exact=False))
    assert plan.predicted_peak_bytes <= LOGITS_BYTES // 2
    assert (got - expected).norm() <= 1e-5 * expected.norm()


def test_evaluation_is_tiled_too(plan):
    job = language_model()
    job.model.eval()
    with torch.no_grad():
        expected = job.model.generate(job.batch["input_ids"][:2, :4], max_new_tokens=3)
        loss = job.forward().loss
        plan.apply(job.model)
        assert_same(job.model.generate(job.batch["input_ids"][:2, :4], max_new_tokens=3), expected)
        output = job.forward()
    assert type(output.logits) is not torch.Tensor and torch.allclose(output.loss, loss)
