"""Find the trainers that a script starts, also in the processes that it starts for its ranks."""

import functools
import importlib
import sys
from dataclasses import dataclass
from typing import Any

from .imports import Callback, after_import

_UNUSED = """\
planner: this process started no transformers, TRL or Lightning trainer, so no budget was applied.
In a loop of your own, add this line above the function that computes the loss:

    @planner.within({budget!r}, optimizer=optimizer)"""


@dataclass
class Launch:
    budget: str
    options: dict[str, Any]
    flags: list[str]
    is_used: bool = False

    def install(self) -> None:
        patches: dict[str, Callback] = {"transformers.trainer": self._patch_transformers}
        patches["multiprocessing.spawn"] = self._patch_spawn
        for package in "lightning.pytorch", "pytorch_lightning":
            patches[f"{package}.trainer.trainer"] = functools.partial(
                self._patch_lightning, package
            )
            patches[f"{package}.strategies.launchers.subprocess_script"] = self._patch_commands
        after_import(patches)

    def say_if_unused(self) -> None:
        if not self.is_used:
            print(_UNUSED.format(budget=self.budget), file=sys.stderr)

    def _planner(self) -> Any:
        from .reporting import ReportingPlanner

        self.is_used = True
        return ReportingPlanner(self.budget, self.options)

    def _patch_transformers(self, module: Any) -> None:
        train = module.Trainer.train

        @functools.wraps(train)
        def planned(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            from ...integrations.transformers import attach

            planner = attach(trainer, self._planner())
            result = train(trainer, *args, **kwargs)
            planner.finish()
            return result

        module.Trainer.train = planned

    def _patch_lightning(self, package: str, module: Any) -> None:
        fit = module.Trainer.fit

        @functools.wraps(fit)
        def planned(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            from ...integrations.lightning import attach

            attach(trainer, self._planner(), importlib.import_module(package))
            return fit(trainer, *args, **kwargs)

        module.Trainer.fit = planned

    def _patch_commands(self, module: Any) -> None:
        """Lightning starts the script once more for each further rank."""
        names = vars(module)
        basic, hydra = names["_basic_subprocess_cmd"], names["_hydra_subprocess_cmd"]

        def through_us(command: list[str]) -> list[str]:
            return [command[0], "-m", "planner", "run", *self.flags, *command[1:]]

        def for_hydra(rank: int) -> tuple[list[str], str]:
            command, folder = hydra(rank)
            return through_us(command), folder

        names["_basic_subprocess_cmd"] = lambda: through_us(basic())
        names["_hydra_subprocess_cmd"] = for_hydra

    def _patch_spawn(self, module: Any) -> None:
        """A spawned process unpickles this first, and so installs the same patches."""
        own = module.get_preparation_data
        module.get_preparation_data = lambda name: own(name) | {"planner": _InstalledByPickle(self)}


@dataclass
class _InstalledByPickle:
    launch: Launch

    def __reduce__(self) -> tuple[Any, ...]:
        return Launch.install, (self.launch,)
