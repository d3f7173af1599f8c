"""What the planner needs of `torch.compile`."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ..ir import Result
from ..ir.errors import PlannerError
from ..patches import Patch
from . import Missing, Private, needs

Function = TypeVar("Function", bound=Callable[..., Any])

_FEATURE = "torch.compile"
_IS_EARLY = torch.__version__ < "2.13"
_frames = Private("torch._C._dynamo.eval_frame")
_MODES = Private("torch.utils._python_dispatch", _FEATURE)
_lacks: list[str] = []
"""What this torch lacks. It is an error only once compiled code is found."""


def _marked(function: Function, for_callees: str) -> Function:
    """This runs at import, so a failure waits until the compiler is really used."""
    try:
        with needs(_FEATURE):
            frames: Any = torch._C._dynamo.eval_frame
            actions = frames._FrameAction.SKIP, getattr(frames._FrameAction, for_callees)
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))
    except PlannerError as error:
        _lacks.append(str(error))
    return function


def check_compiler_is_supported() -> None:
    if _lacks:
        raise PlannerError(_lacks[0])


def never_a_compiled_frame(function: Function) -> Function:
    """Nor is what it calls. The compiler may still inline it into a frame that it compiles."""
    return _marked(function, "SKIP")


def passed_over(function: Function) -> Function:
    """The compiler leaves its frame alone, but not what it calls."""
    return _marked(function, "DEFAULT")


_compiler_is_on: Callable[[], object] = _frames.get_eval_frame_callback
"""Whether frames that start now are offered to the compiler."""


@passed_over
def is_under_the_compiler() -> bool:
    return torch.compiler.is_compiling() or bool(_compiler_is_on())


@passed_over
def unless_compiled(
    ours: Callable[..., Result], theirs: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """The compiler captures `theirs`, as it would without a plan."""
    return (theirs if is_under_the_compiler() else ours)(*args, **kwargs)


@Patch
@contextmanager
def modes_off_while_compiling() -> Iterator[None]:
    """The compiler sees to that itself, except inside DDP's forward."""
    with needs(_FEATURE):
        from torch._dynamo import callback_handler as handler

    with ExitStack() as undo, ExitStack() as modes:
        start = handler.register_start_callback(
            lambda _: modes.enter_context(_MODES._disable_current_modes())
        )
        undo.callback(handler.remove_start_callback, start)
        end = handler.register_end_callback(lambda _: modes.close())
        undo.callback(handler.remove_end_callback, end)
        yield


@contextmanager
def compiler_undisturbed() -> Iterator[None]:
    """For a trace. Its shapes must not make later graphs dynamic, which would change their bits.

    Its graphs stay in the cache, so they must not count towards the limit that ends compilation.
    """
    try:
        with needs(_FEATURE):
            from torch._dynamo import config, convert_frame, pgo

            compilations = convert_frame.FRAME_COMPILE_COUNTER
            sizes, before = copy.deepcopy(pgo._CODE_STATE), compilations.copy()
    except PlannerError as error:
        _lacks.append(str(error))
        before = None
    if before is None:
        yield
        return
    try:
        yield
    finally:
        pgo._CODE_STATE = sizes
        if added := compilations - before:
            config.recompile_limit += max(added.values())


def at_compile_time(function: Function) -> Function:
    """The compiler calls it once, for real. Its own decorator for that takes seconds to import."""
    vars(function)["_dynamo_marked_constant"] = True
    return never_a_compiled_frame(function)


def is_exporting() -> bool:
    """In early releases the public function is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag if _IS_EARLY else torch.compiler.is_exporting()


def _hidden_from_the_compiler(function: Function) -> Function:
    """Unlike the public decorator, this one does not import the compiler."""
    disable = Private("torch", _FEATURE)._disable_dynamo
    return disable if isinstance(disable, Missing) else disable(function, recursive=False)  # type: ignore[return-value]


def outside_the_graph(work: Callable[..., Result], reason: str, *args: Any) -> Result:
    """Run `work(compiled, *args)` eagerly. `compiled(function, *args)` goes back to compiling."""
    torch._dynamo.graph_break(msg=reason)
    return _with_the_compiler_off(work, args)


@_hidden_from_the_compiler
def _with_the_compiler_off(work: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    compiler = _frames.set_eval_frame(None)

    def compiled(function: Callable[..., Any], *args: Any) -> Any:
        _frames.set_eval_frame(compiler)
        try:
            return function(*args)
        finally:
            _frames.set_eval_frame(None)

    try:
        return work(compiled, *args)
    finally:
        _frames.set_eval_frame(compiler)


@contextmanager
def joint_graphs_passed_to(change: Callable[[fx.Graph], None], variants: int) -> Iterator[None]:
    """See each graph that is compiled meanwhile, before it is split into forward and backward."""
    check_compiler_is_supported()
    with needs(_FEATURE):
        import torch._dynamo.config as dynamo
        import torch._functorch.config as config

        theirs: Any = config.joint_custom_pass

    def ours(module: fx.GraphModule, inputs: Any) -> fx.GraphModule:
        module = module if theirs is None else theirs(module, inputs)
        change(module.graph)
        return module

    with (
        # Its cache knows nothing of plans, and its own budget can draw dropout's masks again.
        config.patch(
            joint_custom_pass=ours, enable_autograd_cache=False, activation_memory_budget=1.0
        ),
        dynamo.patch(recompile_limit=dynamo.recompile_limit * variants),
    ):
        yield


class Origin(NamedTuple):
    module: int
    """The id of the innermost module, or 0 for the compiled code itself."""
    call: int
    op: Any
    sequence_number: int


def origin_of(node: fx.Node) -> Origin | None:
    """The eager op that a node of the forward is a piece of."""
    meta = node.meta
    if meta.get("partitioner_tag") != "is_forward" or meta.get("original_aten") is None:
        return None
    module, _, repeats = [*(meta.get("nn_module_stack") or [""])][-1].partition("@")
    identity = int(module) if module.isdecimal() else 0
    return Origin(identity, 1 + int(repeats or 0), meta["original_aten"], meta.get("seq_nr", 0))


def count_compiled(autograd_nodes: Iterable[Any]) -> int:
    return sum(type(node).__name__ == "CompiledFunctionBackward" for node in autograd_nodes)


def recompute_in_backward(node: fx.Node) -> None:
    node.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)
