"""Capture one whole step, forward and backward, and leave the model as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from cost_models.hardware import Hardware
from cost_models.op_facts import NEVER_REPEAT

from ..introspect.user_code import failing_line
from ..ir import Progress, no_progress
from ..ir.errors import IllegalTransform, PlannerError
from ..ir.graph import Trace, forward_ops
from ..ir.transforms import Transform
from ..sandbox.journal import Exposed
from ..sandbox.rng import RngState
from ..step.workload import Workload, step_failure
from ..torch_compat.compiler import Compilations
from .executors import FakeExecutor, NeedsRealData, NeedsRealKernels, RealExecutor
from .forwards import BackwardInALayer
from .frugal import FrugalExecutor
from .layer_drop import HIGH, LOW
from .tracer import RejectsHooks, Tracer
from .verify import check_same, leak


def trace_step(
    workload: Workload,
    progress: Progress = no_progress,
    absent: Hardware | None = None,
    transforms: Mapping[Transform, Any] = MappingProxyType({}),
) -> Trace:
    """`absent` is a GPU whose kernels are swapped in, for a model that is not on one.

    `transforms` are matched. Each has the variant that the step is to run with, or None.
    """
    compilations = Compilations()
    try:
        with compilations.noting():
            trace = _longest_trace(workload, progress, absent, transforms)
    except BaseException:
        compilations.undo()
        raise
    return replace(trace, compilations=compilations)


def _longest_trace(
    workload: Workload,
    progress: Progress,
    absent: Hardware | None,
    transforms: Mapping[Transform, Any],
) -> Trace:
    trace, may_have_skipped = _trace(workload, progress, absent, transforms, HIGH)
    forward = forward_ops(trace) if trace.replaces_checkpointing else []
    # Their checkpointing updates a buffer twice, and reseeds cuDNN's RNNs. So must a plan.
    writes = any(not storage.made_by_step for op in forward for storage in op.writes)
    if writes or any(op.call and op.call.name in NEVER_REPEAT for op in forward):
        workload = replace(workload, replaces_checkpointing=False)
        return _longest_trace(workload, progress, absent, transforms)
    if not may_have_skipped:
        return trace
    other, _ = _trace(workload, progress, absent, transforms, LOW)
    return max(trace, other, key=lambda each: len(each.graph.nodes))


def _trace(
    workload: Workload,
    progress: Progress,
    absent: Hardware | None,
    transforms: Mapping[Transform, Any],
    outcome: float,
) -> tuple[Trace, bool]:
    needs_real: str | None = None
    kinds = [FakeExecutor, FrugalExecutor, RealExecutor]
    unhooked: list[str] = []
    start = RngState.now(workload.device)

    @contextmanager
    def new_tracer() -> Iterator[Tracer]:
        executor = kinds[0](workload.device, workload.is_made_up, workload.is_apart)
        try:
            yield Tracer(workload, executor, progress, absent, outcome, transforms)
        finally:
            executor.restore()

    while True:
        try:
            with new_tracer() as tracer:
                trace = tracer.run(unhooked, start)
            break
        except RejectsHooks as rejection:
            unhooked.append(rejection.args[0])
        except BackwardInALayer:
            workload = replace(workload, is_a_function=False)
        except (PlannerError, IllegalTransform):
            raise
        except (Exception, Exposed) as error:
            if len(kinds) == 1:
                raise step_failure(error) from error  # type: ignore[arg-type]
            known = isinstance(error, (NeedsRealData, Exposed))
            cause = str(error) if known else f"fake tensors raised {type(error).__name__}"
            needs_real = needs_real or cause
            kinds = kinds[-1:] if isinstance(error, NeedsRealKernels) else kinds[1:]
            if workload.is_on_meta:
                raise PlannerError(
                    f"The step cannot be traced without values: {error}. If sample_input is "
                    "right, build the model on a real device instead of on `meta`."
                ) from error
    seen_ops, may_have_skipped = tracer.seen_ops, tracer.may_have_skipped
    del tracer  # It holds the trace's gradients.
    # A step with transforms in place runs the Python that was checked without them.
    if seen_ops is not None and not any(transforms.values()):
        try:
            with new_tracer() as tracer:
                tracer.run_forward(unhooked, start)
        except PlannerError:
            raise
        except (Exception, Exposed) as error:
            raise leak(f"only the second run fails, {failing_line(error)}") from error
        check_same(seen_ops, tracer.seen_ops or [])
    if needs_real and not trace.compiled_calls:
        trace.notes.insert(0, f"Traced on real tensors, because {needs_real}.")
    if needs_real and absent:
        trace.notes.append("Attention is counted as the CPU runs it. Plan on the GPU instead.")
    return trace, may_have_skipped
