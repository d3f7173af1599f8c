"""Capture one whole step, forward and backward, and leave the model as it was."""

from dataclasses import replace

from cost_models.hardware import Hardware

from ..ir import Progress, no_progress
from ..ir.errors import PlannerError
from ..ir.graph import Trace, ops_of
from ..ir.regions import IllegalRegion
from ..torch.tensors import tensors_of_batch
from ..torch.workload import Workload, step_failure
from .census import LongForward, refuse_if_too_long
from .executors import FakeExecutor, NeedsRealData, RealExecutor
from .layer_drop import HIGH, LOW
from .tracer import RejectsHooks, Tracer


def trace_step(
    workload: Workload, progress: Progress = no_progress, absent: Hardware | None = None
) -> Trace:
    """`absent` is a GPU whose kernels are swapped in, for a model that is not on one."""
    trace, may_have_skipped = _trace(workload, progress, absent, HIGH)
    forward = ops_of(trace.graph)[: trace.forward_end] if trace.replaces_checkpointing else []
    if any(not storage.made_by_step for op in forward for storage in op.writes):
        # Their checkpointing updates such a buffer twice, and so must the planned model.
        return trace_step(replace(workload, replaces_checkpointing=False), progress, absent)
    if not may_have_skipped:
        return trace
    other, _ = _trace(workload, progress, absent, LOW)
    return max(trace, other, key=lambda each: len(each.graph.nodes))


def _trace(
    workload: Workload, progress: Progress, absent: Hardware | None, outcome: float
) -> tuple[Trace, bool]:
    needs_real: str | None = None
    tensors = [*workload.model.parameters(), *tensors_of_batch((workload.args, workload.kwargs))]
    on_meta = any(tensor.is_meta for tensor in tensors)
    unhooked: list[str] = []
    is_counted = False
    while True:
        executor = (RealExecutor if needs_real else FakeExecutor)(
            workload.device, workload.is_made_up, workload.is_apart
        )
        tracer = Tracer(workload, executor, progress, absent, outcome)
        try:
            trace = tracer.run(unhooked, is_counted)
        except LongForward:
            if not workload.parallelism:
                refuse_if_too_long(workload)
            is_counted = True
        except RejectsHooks as rejection:
            unhooked.append(rejection.args[0])
        except (PlannerError, IllegalRegion):
            raise
        except Exception as error:
            if needs_real:
                raise step_failure(error) from error
            known = isinstance(error, NeedsRealData)
            needs_real = str(error) if known else f"fake tensors raised {type(error).__name__}"
            if on_meta:
                raise PlannerError(
                    f"The step cannot be traced without values: {error}. If sample_input is "
                    "right, build the model on a real device instead of on `meta`."
                ) from error
        else:
            if needs_real:
                trace.notes.insert(0, f"Traced on real tensors, because {needs_real}.")
            if needs_real and absent:
                trace.notes.append(
                    "Attention is counted as the CPU runs it. Plan on the GPU instead."
                )
            return trace, tracer.may_have_skipped
        finally:
            executor.restore()
