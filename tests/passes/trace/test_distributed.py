"""DDP and FSDP2 on two real processes, against the same wrappers without a plan."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from planner import BudgetError, Plan, PlannerError, PlanWarning, measure
from tests import models
from tests.meter import Job, assert_same, local, peaks_of_steps, seed, state_of, train
from tests.passes.actions import test_tiles
from tests.passes.test_compile import UNFUSED, warm_up, without_batch_norm

pytestmark = pytest.mark.slow

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def job_of(rank, name):
    """The same weights on every rank, and other data."""
    job = getattr(models, name)()
    if isinstance(job.batch, dict):
        job.batch = {key: value.roll(rank, -1) for key, value in job.batch.items()}
    else:
        job.batch = job.batch + rank
    return job


def replicate(job, **settings):
    job.model = DistributedDataParallel(job.model, **settings)
    return job


def blocks_of(model):
    return list(model.model.layers if hasattr(model, "model") else getattr(model, "layers", model))


def shard(job, form="", **settings):
    settings = {"mesh": init_device_mesh("cpu", (2,)), **settings}
    blocks = blocks_of(job.model)
    if form == "frozen":
        job.model.requires_grad_(False)
        for block in blocks:
            block.mlp.up_proj.requires_grad_(True)
    for block in blocks:
        if form == "nested":
            fully_shard(block.mlp, **settings)
        fully_shard(block, **settings)
    if form == "grouped":
        fully_shard(job.model.model.embed_tokens, **settings)
        fully_shard([job.model.model.norm, job.model.lm_head], **settings)
    fully_shard(job.model, **settings)
    for number, block in enumerate(blocks if form == "prefetching" else ()):
        block.set_modules_to_forward_prefetch(blocks[number + 1 : number + 3])
        block.set_modules_to_backward_prefetch(blocks[max(0, number - 2) : number][::-1])
    return job


def needs_a_second_reading(peak, limit):
    """On a busy machine a thread of gloo's may still free a buffer, which the profiler then counts
    until its address is used again. That can only raise a reading, so a second one tells."""
    is_over = torch.tensor(int(peak > limit))
    torch.distributed.all_reduce(is_over)
    return bool(is_over)


def assert_holds(build, budget, accuracy, micro_batches=1, **options):
    plain, job = train(build(), steps=3, micro_batches=micro_batches), build()
    plan = job.plan(budget, grad_accumulation=micro_batches > 1, **options)
    plan.apply(job.model)
    run = train(job, steps=3, micro_batches=micro_batches)
    assert_same(run.results, plain.results)
    if needs_a_second_reading(run.peak, plan.predicted_peak_bytes):
        plan.apply((job := build()).model)
        run = train(job, steps=3, micro_batches=micro_batches)
    peaks = run.peak, plan.predicted_peak_bytes, plain.peak
    assert run.peak <= plan.predicted_peak_bytes <= min(plan.budget_bytes, accuracy * run.peak), (
        peaks
    )
    assert run.peak < 0.85 * plain.peak, peaks
    return plan.model_dump()


def ddp_holds(rank, name, settings, micro_batches):
    def build():
        return replicate(job_of(rank, name), **settings)

    return assert_holds(build, "min", 1.03, micro_batches)


@pytest.mark.parametrize(
    ("name", "settings", "micro_batches"),
    [
        ("llama", {}, 1),
        ("llama", {"gradient_as_bucket_view": True}, 1),
        ("llama", {"find_unused_parameters": True}, 2),
        ("convnet", {}, 1),
    ],
    ids=str,
)
def test_ddp_is_exact_and_fits_with_its_buckets(on_two_ranks, name, settings, micro_batches):
    first, second = on_two_ranks(ddp_holds, name, settings, micro_batches)
    assert first == second


def fsdp_holds(rank, name, budget, settings, micro_batches):
    def build():
        return shard(job_of(rank, name), **settings)

    return assert_holds(build, budget, 1.08, micro_batches)


@pytest.mark.parametrize(
    ("name", "budget", "settings", "micro_batches"),
    [
        ("llama", "65%", {}, 1),
        ("llama", "min", {}, 2),
        ("llama", "min", {"reshard_after_forward": False}, 1),
        ("llama", "min", {"form": "nested", "reshard_after_forward": True}, 1),
        ("llama", "min", {"form": "grouped"}, 1),
        ("llama", "min", {"form": "prefetching"}, 1),
        ("llama", "min", {"form": "frozen"}, 1),
        ("encoder", "min", {"mp_policy": BF16}, 1),
        ("wide", "min", {}, 1),
        ("routed", "min", {}, 1),
    ],
    ids=lambda value: "bf16" if value == {"mp_policy": BF16} else str(value),
)
def test_fsdp_is_exact_and_fits(on_two_ranks, name, budget, settings, micro_batches):
    first, second = on_two_ranks(fsdp_holds, name, budget, settings, micro_batches)
    assert first == second


def on_a_mesh(rank, shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
    return assert_holds(lambda: shard(job_of(rank, "wide"), mesh=mesh), "min", 1.25)


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)], ids=str)
def test_hybrid_sharding(on_two_ranks, shape):
    first, second = on_two_ranks(on_a_mesh, shape)
    assert first == second and first["assumptions"]["fsdp"] == shape[1]


def compiled_on_each_rank(rank, wrap, backend, is_planned_first):
    def run(budget):
        torch.compiler.reset()
        job = without_batch_norm()
        job.batch, blocks = job.batch + rank, list(job.model)
        wrap(job)
        if budget and is_planned_first:
            job.plan(budget).apply(job.model)
        for block in blocks:
            block.compile(backend=backend)
        if budget and not is_planned_first:
            job.plan(budget).apply(job.model)
        return train(warm_up(job))

    plain = run(None)
    planned = run(budget := int(0.7 * plain.peak))
    assert_same(planned.results, plain.results)
    assert planned.peak <= budget


def whole_on_each_rank(rank):
    """The compiler splits DDP's graph at its buckets."""
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1000

    def run(budget):
        torch.compiler.reset()
        job = without_batch_norm()
        job.batch = job.batch + rank
        job.model = torch.compile(replicate(job, bucket_cap_mb=0.02).model)
        if budget:
            job.plan(budget).apply(job.model)
        return train(warm_up(job))

    plain = run(None)
    planned = run(budget := int(0.7 * plain.peak))
    assert_same(planned.results, plain.results)
    assert planned.peak <= budget


@pytest.mark.parametrize("wrap", [replicate, shard])
@pytest.mark.parametrize(("backend", "is_planned_first"), [(UNFUSED, False), ("inductor", True)])
def test_compiled_blocks_keep_both_promises(on_two_ranks, wrap, backend, is_planned_first):
    on_two_ranks(compiled_on_each_rank, wrap, backend, is_planned_first)


def test_a_replica_that_is_compiled_whole_keeps_both_promises(on_two_ranks):
    on_two_ranks(whole_on_each_rank)


def offloads(rank, folder):
    assert_holds(
        lambda: shard(job_of(rank, "llama")), "70%", 1.08, recompute=False, offload_dir=folder
    )


def test_fsdp_offloads_activations_and_leaves_gathered_parameters(on_two_ranks, tmp_path):
    on_two_ranks(offloads, tmp_path)


def without_sync(rank):
    def loop(job):
        def forward(calls=iter(range(100)), inner=job.forward):  # noqa: B008
            job.model.set_requires_gradient_sync(next(calls) % 2 == 1)
            return inner()

        job.forward = forward
        return train(job, micro_batches=2)

    plain, job = loop(shard(job_of(rank, "wide"))), shard(job_of(rank, "wide"))
    (plan := job.plan("min", grad_accumulation=True)).apply(job.model)
    with pytest.warns(PlanWarning) as warned:
        assert loop(job).peak > plan.budget_bytes
    cause, effect = (str(each.message) for each in warned)
    assert "gradient sync is off" in cause and "over its budget" in effect
    job = shard(job_of(rank, "wide"))
    job.model.set_requires_gradient_sync(False)
    plan = job.plan("min", grad_accumulation=True)
    plan.apply(job.model)
    run = loop(job)
    assert_same(run.results, plain.results)
    assert run.peak <= plan.budget_bytes < plain.peak, (run.peak, plan.budget_bytes, plain.peak)


def test_whole_gradients_count_if_fsdp_does_not_sync(on_two_ranks):
    on_two_ranks(without_sync)


def applied_and_then_wrapped(rank, path, wrap, settings):
    plan, job = Plan.load(path), job_of(rank, "llama")
    plan.apply(job.model)
    run = train(wrap(job, **settings), steps=3)
    assert_same(run.results, train(wrap(job_of(rank, "llama"), **settings), steps=3).results)
    figures = plan.predicted_peak_bytes, run.peak, plan.budget_bytes
    assert 0.92 * plan.predicted_peak_bytes <= run.peak <= plan.budget_bytes, figures


@pytest.mark.parametrize(
    ("options", "wrap", "settings"),
    [
        ({"ddp": True}, replicate, {}),
        ({"fsdp": 2}, shard, {}),
        ({"fsdp": 2, "fsdp_dtype": torch.bfloat16}, shard, {"mp_policy": BF16}),
    ],
    ids=["ddp", "fsdp", "fsdp in bf16"],
)
def test_one_process_plans_for_two(on_two_ranks, tmp_path, options, wrap, settings):
    models.llama().plan("70%", **options).save(tmp_path / "plan.yaml")
    on_two_ranks(applied_and_then_wrapped, tmp_path / "plan.yaml", wrap, settings)


def states_hold(rank, wrap, settings, micro_batches, folder):
    def build():
        seed(0)
        job = Job(
            nn.Sequential(*(nn.Linear(256, 256) for _ in range(12))), torch.ones(8, 256) + rank
        )
        return wrap(job, **settings)

    def run(budget):
        """The model is built under the meter, which would not see older weights leave."""
        made = {}

        def loop():
            made["model"] = (job := build()).model
            optimizer = torch.optim.AdamW(job.model.parameters())
            if budget:
                options = {"optimizer": optimizer, "grad_accumulation": micro_batches > 1}
                job.plan(budget, offload_states=True, offload_dir=folder, **options).apply(
                    job.model
                )
            yield
            for _ in range(3):
                for _ in range(micro_batches):
                    job.loss_fn(job.forward()).backward()
                nn.utils.clip_grad_norm_(job.model.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
                yield

        return max(peaks_of_steps(loop())[1:]), state_of(made["model"])

    plain, expected = run(None)
    with pytest.raises(BudgetError, match=r"With offload_states=True .* which is enough"):
        build().plan(budget := int(0.65 * plain), grad_accumulation=micro_batches > 1)
    peak, results = run(budget)
    assert_same(results, expected)
    if needs_a_second_reading(peak, budget):
        peak, _ = run(budget)
    assert peak <= budget, (peak, budget)


@pytest.mark.parametrize(
    ("wrap", "settings", "micro_batches"),
    [(replicate, {}, 2), (replicate, {"gradient_as_bucket_view": True}, 1), (shard, {}, 1)],
)
def test_offloaded_states(on_two_ranks, tmp_path, wrap, settings, micro_batches):
    on_two_ranks(states_hold, wrap, settings, micro_batches, tmp_path)


def under_fsdps_own_offload(rank):
    policy = CPUOffloadPolicy(pin_memory=False)
    assert_holds(lambda: shard(job_of(rank, "llama"), offload_policy=policy), "min", 1.1)


def test_a_model_under_fsdps_own_offload_is_planned_as_it_is(on_two_ranks):
    on_two_ranks(under_fsdps_own_offload)


def host_budget_of_a_rank(rank):
    return (
        replicate(job_of(rank, "mlp")).plan("100%", hardware="h100").assumptions.host_budget_bytes
    )


def test_ranks_share_their_hosts_memory(on_two_ranks):
    alone = job_of(0, "mlp").plan("100%", hardware="h100").assumptions.host_budget_bytes
    assert list(on_two_ranks(host_budget_of_a_rank)) == [alone // 2] * 2


def wrong_orders(rank):
    plan = job_of(rank, "mlp").plan("60%")
    for wrap, right_order in (replicate, "Wrap the model first"), (shard, "fully_shard first"):
        with pytest.raises(PlannerError, match=right_order):
            plan.apply(wrap(job_of(rank, "mlp")).model)
        job = job_of(rank, "mlp")
        plan.apply(job.model)
        with pytest.raises(PlannerError, match=right_order):
            wrap(job).forward()
    job = job_of(rank, "mlp")
    job.plan("60%", fsdp=2).apply(job.model)
    with pytest.raises(PlannerError, match=r"expects an FSDP unit .* has no FSDP unit"):
        job.forward()
    job.model = nn.Sequential(*(shard(job_of(rank, "mlp")).model for _ in range(2)))
    with pytest.raises(PlannerError, match="then on the whole model"):
        job.plan("60%")
    with pytest.raises(PlannerError, match="in your own loop"):
        measure(replicate(job_of(rank, "mlp")).model, job.batch)


def test_other_orders_are_refused_with_the_right_one(on_two_ranks):
    on_two_ranks(wrong_orders)


def uneven(rank, wrap):
    job = wrap(models.mlp(rows=4096 if rank else 256))
    with pytest.raises(BudgetError, match="On rank 1") as refusal:
        job.plan("2MB")
    plan = job.plan(refusal.value.min_budget_bytes)
    with pytest.raises(PlannerError, match="different plans"):
        plan.model_copy(update={"budget_bytes": 10**9 + rank}).apply(job.model)
    with pytest.raises(PlannerError, match="On rank 0: The budget 'much'"):
        job.plan("60%" if rank else "much")
    assert "forward" not in vars(getattr(job.model, "module", job.model))
    plan.apply(job.model)
    assert train(job).peak <= plan.budget_bytes
    return plan.model_dump()


@pytest.mark.parametrize("wrap", [replicate, shard])
def test_ranks_take_the_heaviest_plan_or_fail_together(on_two_ranks, wrap):
    first, second = on_two_ranks(uneven, wrap)
    assert first == second and "4096" in first["assumptions"]["inputs"][0]


def test_the_command_line_plans_and_checks_for_a_cluster(run):
    flags = "--budget", "70%", "--hardware", "h100", "--fsdp", "8", "--fsdp-dtype", "bfloat16"
    source = "from tests.models import mlp\njob = mlp(rows=1 << 18)\n"
    source += "model, sample_input = job.model, job.batch"
    status, said = run("model.py", *flags, "-o", "plan.yaml", source=source)
    assert status == 0 and "FSDP over 8 ranks" in " ".join(said.split())
    assert run("check", "model.py", "plan.yaml", "-o", "again.yaml", source=source)[0] == 0
    assert Plan.load("again.yaml") == Plan.load("plan.yaml")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fsdp": 0}, "number of ranks"),
        ({"fsdp": True}, "number of ranks"),
        ({"fsdp": 2, "ddp": True}, "not both"),
        ({"fsdp_dtype": torch.bfloat16}, "needs fsdp"),
        ({"fsdp": 2, "fsdp_dtype": "bf16"}, "must be torch.bfloat16"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(PlannerError, match=cause):
        models.mlp().plan("60%", **options)


def tiles_under(rank, wrap):
    def gradients(job):
        job.loss_fn(job.forward()).backward()
        found = torch.cat([local(p.grad).flatten() for p in job.model.parameters()])
        job.model.zero_grad()
        return found

    job = test_tiles.language_model()
    job.batch = {key: value.roll(rank, -1) for key, value in job.batch.items()}
    expected, plan = gradients(wrap(job)), job.plan("min", exact=False)
    plan.apply(job.model)
    assert {"lm_head", "mlp"} <= test_tiles.tiled_in(plan)
    assert (gradients(job) - expected).norm() <= 1e-5 * expected.norm()
    assert train(job).peak <= plan.budget_bytes < test_tiles.LOGITS_BYTES


@pytest.mark.parametrize("wrap", [replicate, shard])
def test_tiles_give_each_rank_its_gradients(on_two_ranks, wrap):
    on_two_ranks(tiles_under, wrap)
