import pickle
import re

import pytest

from planner import BudgetError, PlannerError
from planner.budget import parse_budget
from tests import models


@pytest.mark.parametrize(
    ("budget", "nbytes"),
    [
        (1234, 1234),
        (12e9, 12 * 10**9),
        (0.8 * 1234, 987),
        ("12GB", 12 * 10**9),
        ("12GiB", 12 * 2**30),
        (" 1.5 gb", 15 * 10**8),
        ("800M", 8 * 10**8),
        ("4.35GB", 4_350_000_000),
        ("512 B", 512),
    ],
)
def test_sizes(budget, nbytes):
    assert parse_budget(budget) == ("bytes", nbytes)


@pytest.mark.parametrize(
    "budget",
    ["12", "-1GB", "0GB", "lots", "1,500GB", "nanGB", " ", 0, 0.6, float("inf"), True, None],
)
def test_anything_else_is_refused_by_name(budget):
    with pytest.raises(PlannerError, match=re.escape(str(budget))):
        parse_budget(budget)


@pytest.mark.parametrize("budget", [0.8, "0.8", ".80"])
def test_a_fraction_is_told_to_be_a_percentage(budget):
    with pytest.raises(PlannerError, match='write "80%"'):
        parse_budget(budget)


def test_a_share_is_of_the_unplanned_peak():
    plan = models.mlp().plan("62.5%")
    assert plan.budget_bytes == plan.baseline_peak_bytes * 5 // 8


def test_a_budget_error_crosses_processes_whole():
    error = pickle.loads(pickle.dumps(BudgetError("too small", 7)))
    assert (str(error), error.min_budget_bytes) == ("too small", 7)
