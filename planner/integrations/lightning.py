"""Lightning."""

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from passes.actions.states.placement import before_step
from passes.ir.errors import PlannerError
from passes.patches import Slot, replaced

from ..adaptive.new_plans import Loop
from ..adaptive.phases import Held, Phase
from ..plan import Plan
from .batches import largest_batch
from .trainers import StepPlanner

_EVALUATION = Phase("evaluation", "the batch size of its loader")


def lightning_callback(budget: float | str, **options: Any) -> Any:
    """A callback that makes `training_step` fit the budget. It has `plan` and `plans`.

    Args:
        budget: As for `optimize`.
        options: As for `plan_trainer`.
    """
    return _rebuilt(StepPlanner(budget, options))


def attach(trainer: Any, planner: StepPlanner, package: Any) -> None:
    """It replaces any earlier planner."""
    others = (each for each in trainer.callbacks if not isinstance(each, _Hooks))
    trainer.callbacks = [_callback_class(package)(planner), *others]


def _package() -> Any:
    """It has two names, whose classes do not mix."""
    is_old = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    try:
        return importlib.import_module("pytorch_lightning" if is_old else "lightning.pytorch")
    except ImportError as error:
        raise PlannerError("lightning_callback needs Lightning: pip install lightning.") from error


@functools.cache
def _callback_class(package: Any) -> type:
    return type("MemoryPlanCallback", (_Hooks, package.Callback), {})


def _rebuilt(planner: StepPlanner) -> Any:
    return _callback_class(_package())(planner)


class _Hooks:
    """`training_step` is replaced only while a batch trains, so no saved copy holds ours."""

    def __init__(self, planner: StepPlanner) -> None:
        self._planner, self._undo, self._phase = planner, ExitStack(), ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._planner,)

    @property
    def plan(self) -> Plan | None:
        return self._planner.plan

    @property
    def plans(self) -> list[Plan]:
        return self._planner.plans

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if isinstance(batch, Iterator):
            raise PlannerError(
                "A training_step that loads batches itself cannot be planned as a whole. "
                "Use optimize and apply on the network inside the module."
            )
        self._undo.close()
        training_step = module.training_step

        def largest(given: Any, is_thorough: bool) -> Any:
            found = largest_batch(trainer.train_dataloader, is_thorough) if given is None else given
            if found is None:
                return None
            found = module.on_before_batch_transfer(
                trainer.precision_plugin.convert_input(found), 0
            )
            found = module.transfer_batch_to_device(found, module.device, 0)
            return module.on_after_batch_transfer(found, 0)

        @functools.wraps(training_step)
        def planned(batch: Any, *args: Any, **kwargs: Any) -> Any:
            # Lightning clears gradients after the forward, and its loader may be a batch ahead.
            known = {
                "optimizer": trainer.optimizers,
                "grad_accumulation": module.automatic_optimization,
            }
            silent = [(Slot(vars(module), "log", module.log), _no_log)]
            loop = Loop({"model": module}, known, 1, lambda: replaced(silent))
            return self._planner.step(
                lambda each: training_step(each, *args, **kwargs), batch, loop, largest
            )

        slot = Slot(vars(module), "training_step", training_step)
        self._undo.enter_context(replaced([(slot, planned)]))

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        before_step(optimizer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._phase.close()  # Its check before training comes after resuming.
        held = functools.partial(Held, [module], trainer.optimizers)
        self._phase.enter_context(self._planner.phase(_EVALUATION, held, trainer.state.fn == "fit"))

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._undo.enter_context(self._planner.evaluating())

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._phase.enter_context(self._planner.resuming() if trainer.ckpt_path else nullcontext())

    def on_train_start(self, *args: Any) -> None:
        self._phase.close()

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._phase.close()
        self._planner.finish()

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        self._undo.close()
        self._phase.__exit__(type(error), error, error.__traceback__)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()

    on_train_epoch_end = on_validation_batch_end = on_test_batch_end = on_train_batch_end
    on_test_start, on_test_batch_start = on_validation_start, on_validation_batch_start
    on_validation_end = on_test_end = on_train_start


def _no_log(*args: Any, **kwargs: Any) -> None:
    """A traced step has no values to log."""
