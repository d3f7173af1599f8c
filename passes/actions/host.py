"""What the actions that use the host share, over all plans of one step."""

import math

from ..devices.base import Device, Store
from ..devices.extents import HostBudget
from ..ir.actions import Resources
from ..ir.plan import PlanData


def host_budget_of(plan: PlanData, resources: Resources) -> HostBudget:
    limit = plan.assumptions.host_budget_bytes
    return resources.shared.setdefault(HostBudget, HostBudget(math.inf if limit is None else limit))


def store_of(plan: PlanData, device: Device, resources: Resources) -> Store:
    if (key := (Store, device)) not in resources.shared:
        budget = host_budget_of(plan, resources)
        resources.shared[key] = device.new_store(resources.offload_dir, budget)
    return resources.shared[key]
