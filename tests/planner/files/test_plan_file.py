import functools
import re
from collections import OrderedDict
from pathlib import Path

import pytest
from torch import nn

from passes.devices import device_at
from planner import Plan, PlannerError, optimize
from planner.files.plan_file import to_yaml
from planner.hardware import load_hardware
from tests import models
from tests.meter import assert_same, train

SAMPLES = Path(__file__).parents[2] / "samples"


@functools.cache
def plan():
    return models.mlp(depth=12).plan("45%")


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "plan.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Plan.load(path)

    return load


def test_a_saved_plan_loads_whole(tmp_path):
    plan().save(tmp_path / "plan.yaml")
    assert Plan.load(tmp_path / "plan.yaml") == plan()
    assert [path.name for path in tmp_path.iterdir()] == ["plan.yaml"]


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_each_format_still_opens_and_holds(version):
    old, job = Plan.load(SAMPLES / f"plan-format-{version}.yaml"), models.mlp()
    assert old.predicted_peak_bytes <= old.budget_bytes == 3_000_000
    old.apply(job.model)
    run = train(job)
    assert run.peak <= old.budget_bytes
    assert_same(run.results, train(models.mlp()).results)


@pytest.mark.parametrize(
    ("name", "section", "expected"),
    [
        (
            "sliced-loss",
            "rows",
            {"losses": {":cross_entropy": {"width": 8192, "starts": [":log_softmax", ":to_copy"]}}},
        ),
        ("states", "offload", {"window_bytes": 2084864, "drain_at": "3.3"}),
        ("states", "states", {"steps_in_buckets": True}),
    ],
)
def test_format_3_keeps_its_predictions_and_what_its_actions_need(load, name, section, expected):
    old = Plan.load(SAMPLES / f"plan-format-3-{name}.yaml")
    assert old.predicted_peak_bytes and load(to_yaml(old)) == old
    assert expected.items() <= old.layout.sections[section].items()


def test_format_1_still_opens_with_its_sharding():
    old = Plan.load(SAMPLES / "plan-format-1-fsdp.yaml")
    assert (old.assumptions.fsdp, old.assumptions.fsdp_dtype) == (2, "bfloat16")
    assert old.layout.units["8"] == "2 ranks, reshards, gathers bfloat16, reduces float32"
    assert old.predicted_peak_bytes == 36361028


def test_hardware_format_1_still_opens():
    hardware = load_hardware(SAMPLES / "hardware-format-1.yaml", device_at("cpu"))
    assert (hardware.flops["bfloat16"], hardware.memory_bytes) == (2e11, 16 * 10**9)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: f"# geprüft\n---\n{text}".encode("cp1252"),
        lambda text: text.replace("action: keep", "action: Keep"),
        lambda text: re.sub(r"'([0-9]+)':", r"\1:", text),
    ],
)
def test_loads_as_people_save_it(load, save):
    assert load(save(to_yaml(plan()))) == plan()


@pytest.mark.parametrize(
    ("old", "new"), [("action: keep", "action: checkpoint"), ("budget_bytes: ", "budget_bytes: 1")]
)
def test_an_edit_voids_the_predictions(load, old, new):
    edited = load(to_yaml(plan()).replace(old, new, 1))
    assert (edited.predicted_peak_bytes, edited.predicted_overhead) == (None, None)
    assert "edited" in str(edited)
    assert load(to_yaml(edited)) == edited


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("damage", "saying"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text.replace("\n  ", "\n\t"), "not tabs"),
        (lambda text: text.replace("end: of plan", "end: !!bool maybe"), "type 'bool'"),
        (lambda text: text.replace("end: of plan", "end: [!!timestamp x]"), "type 'timestamp'"),
        (lambda text: text.replace("end: of plan", "end: !!set x"), "line"),
        (lambda text: "- a list", "one YAML mapping"),
        (lambda text: text[: text.index("layout:")], "cut short"),
        (lambda text: text.replace("format: 5", "format: 99"), "Upgrade"),
        (lambda text: text.replace("action: keep", "action: kep", 1), "'kep'"),
        (lambda text: text + "budget_bytes: 5\n", "'budget_bytes' is repeated"),
        (lambda text: text.replace("{0-11}", "{0-99999999999}"), "enormous range"),
        (lambda text: text.replace("  modules:", "  nodules:"), "layout.modules"),
        (lambda text: text.replace("as_bits: true", "as_bits: maybe"), "as_bits"),
        (lambda text: text.replace("as_bits: true", "as_bytes: true"), "as_bytes"),
        (lambda text: text.replace("  modules:", "  sections: {tiles: {}}\n  modules:"), "tiles"),
        (lambda text: text.replace("  modules:", "  modules: 1\n  nodules:"), "damaged"),
        (lambda text: "a: !!python/object/apply:os.getcwd []", "not plain"),
        (lambda text: "[" * 40 + "]" * 40, "nests deeper"),
        (lambda text: BOMB, "aliases"),
        (lambda text: "a: &a [*a]", "aliases"),
        (lambda text: bytes(range(256)), "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_by_name(load, damage, saying):
    with pytest.raises(PlannerError, match=re.escape(saying)) as caught:
        load(damage(to_yaml(plan())))
    assert "plan.yaml" in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a: b # c", "{0-3}", "x\ny\x1b[2J", "on", "007", "@2", "größe"])
def test_module_names_stay_text(load, name):
    inner = nn.Sequential(OrderedDict({name: models.mlp().model}))
    odd = optimize(nn.Sequential(inner), models.mlp().batch, "60%")
    assert load(to_yaml(odd)) == odd
    assert "\x1b" not in to_yaml(odd) + str(odd)


def test_the_offload_directory_is_not_saved(load, tmp_path):
    job = models.mlp()
    offloading = job.plan("70%", recompute=False, offload_dir=tmp_path)
    text = to_yaml(offloading)
    assert load(text) == offloading
    assert str(tmp_path) not in text
    with pytest.raises(PlannerError, match="offload_dir"):
        load(text).apply(job.model)
    load(text).apply(job.model, offload_dir=tmp_path)
    assert train(job).peak <= load(text).budget_bytes
