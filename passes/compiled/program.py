"""Read the `call` that Inductor has generated. Whatever is not understood gives no program.

It reads the source, since that is all that a graph from Inductor's cache still has.
"""

from __future__ import annotations

import ast
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType

from .kernels import Signature, signature_of
from .order import hoist_library_calls
from .statements import Allocation, Check, Launch, Program, Reuse, Statement

_ALLOCATE = re.compile(r"empty_strided_(cpu|cuda)")
# These go through the dispatcher, or touch no tensor's memory.
_PLAIN = re.compile(
    r"(torch\.ops|aten|extern_kernels|inductor_ops|math)\.[\w.]+|reinterpret_tensor|get_raw_stream"
    r"|copy_if_misaligned|copy_misaligned|torch\.cuda\.set_device|(torch\.)?device|min|max|abs|int"
    r"|float|bool|round|RuntimeError|\w+\.(size|stride|item|copy_|zero_|dim|storage_offset)"
)
_VIEW, _GUARD = "reinterpret_tensor", "torch.cuda._DeviceGuard"


class NotUnderstood(Exception):
    pass


def parse(source: str, saved: slice, is_backward: bool) -> Program:
    """`saved` are the results that only backward gets."""
    tree = ast.parse(source)
    calls = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == "call"]
    if len(calls) != 1:
        raise NotUnderstood
    devices: set[int] = set()
    *body, end = _flat(calls[0].body, devices)
    inputs = _bound(body.pop(0)) if body and ast.unparse(body[0]).endswith("= args") else []
    if not isinstance(end, ast.Return) or len(devices) > 1:
        raise NotUnderstood
    kernels, lines = dict(_kernels(tree)), source.split("\n")
    body = [each for each in body if not isinstance(each, ast.Delete)]
    body = [each for each in body if ast.unparse(each) != "args.clear()"]
    statements = [_statement(each, kernels, lines[each.lineno - 1]) for each in body]
    if not isinstance(end.value, (ast.Tuple, ast.List)):
        raise NotUnderstood
    _check_calls(end)
    _find_fresh_buffers(statements)
    pairs = zip(body, statements, strict=True)
    views = (own for node, own in pairs if _callee(node) == _VIEW and type(own) is Statement)
    aliases = [(view.binds[0], view.reads[1]) for view in views if view.binds]
    if is_backward:
        hoist_library_calls(inputs, statements)
    results = _find_lifetimes(inputs, statements, end.value.elts, saved, aliases)
    digest = f"{zlib.crc32(ast.unparse(calls[0]).encode()):08x}"
    return Program(inputs, statements, results, min(devices, default=None), digest)


def _flat(body: list[ast.stmt], devices: set[int]) -> Iterator[ast.stmt]:
    for each in body:
        if not isinstance(each, ast.With):
            yield each
            continue
        guard = each.items[0].context_expr
        if not (isinstance(guard, ast.Call) and ast.unparse(guard.func) == _GUARD):
            raise NotUnderstood  # Such as another stream.
        devices.add(ast.literal_eval(guard.args[0]))
        yield from _flat(each.body, devices)


def _kernels(tree: ast.Module) -> Iterator[tuple[str, Signature]]:
    for each in tree.body:
        if _callee(each) in ("async_compile.cpp_pybinding", "async_compile.triton"):
            name, text = _bound(each)[0], ast.literal_eval(_call_in(each).args[1])
            if signature := signature_of(name, text):
                yield name, signature


def _statement(node: ast.stmt, kernels: Mapping[str, Signature], line: str) -> Statement:
    callee, reads, binds = _callee(node), _read(node), _bound(node)
    if callee.startswith("assert_"):
        return Check(_compiled(node), [], [])
    if (device := _ALLOCATE.fullmatch(callee)) and len(binds) == 1:
        return _allocation(binds, device[1], _call_in(node).args)
    if line.endswith("# reuse") and isinstance(node, ast.Assign) and callee in ("", _VIEW):
        old, *layout = _call_in(node).args if callee else [node.value]
        if not isinstance(old, ast.Name) or (layout and ast.unparse(layout[2]) != "0"):
            raise NotUnderstood
        return Reuse(_tuple(layout[:2]), reads, binds, old=old.id, layout=layout[:2])
    if isinstance(node, ast.Expr) and callee:
        call = _call_in(node)
        args, keywords = list(call.args), {k.arg: k.value for k in call.keywords}
        signature = kernels.get(callee.removesuffix(".run"))
        has_out = callee.startswith("extern_kernels.") and isinstance(keywords.get("out"), ast.Name)
        if (signature or has_out) and not any(isinstance(each, ast.Starred) for each in args):
            args += [] if signature else [keywords.pop("out")]
            given = ast.Dict([*map(ast.Constant, keywords)], [*keywords.values()])
            _check_calls(*args, given)
            names = [each.id if isinstance(each, ast.Name) else None for each in args]
            code = _tuple([ast.List(args, ast.Load()), given])
            return Launch(code, reads, [], callee=callee, names=names, signature=signature)
    is_assertion = isinstance(node, ast.If) and [*map(type, node.body + node.orelse)] == [ast.Raise]
    if not (is_assertion or isinstance(node, (ast.Assign, ast.Expr))):
        raise NotUnderstood
    _check_calls(node)
    return Statement(_compiled(node), reads, binds)


def _find_fresh_buffers(statements: list[Statement]) -> None:
    first_uses: dict[str, Statement] = {}
    for each in reversed(statements):
        if isinstance(each, Reuse) and isinstance(use := first_uses.get(each.binds[0]), Launch):
            (name,) = each.binds
            roles = [use.role_of(at) for at, own in enumerate(use.names) if own == name]
            each.is_fresh = roles == ["out"] and use.reads.count(name) == 1
        first_uses |= dict.fromkeys(each.reads, each)
    made: dict[str, Allocation] = {}
    for number, each in enumerate(statements):
        if isinstance(each, Allocation):
            made[each.binds[0]] = each
        elif isinstance(each, Reuse) and (old := made.get(each.old)):
            arguments = [*(each.layout or old.arguments[:2]), *old.arguments[2:]]
            made[each.binds[0]] = _allocation(each.binds, old.device, arguments)
            statements[number] = made[each.binds[0]] if each.is_fresh else each


def _allocation(binds: list[str], device: str, arguments: Sequence[ast.expr]) -> Allocation:
    reads = [name for each in arguments for name in _read(each)]
    return Allocation(_tuple(arguments), reads, binds, device=device, arguments=arguments)


def _find_lifetimes(
    inputs: list[str],
    statements: list[Statement],
    results: list[ast.expr],
    saved: slice,
    aliases: list[tuple[str, str]],
) -> list[tuple[CodeType, list[str]] | None]:
    """Each buffer is freed after its last use, and saved after the last use of any alias."""
    statements.insert(0, Statement(_compiled(ast.Pass()), [], inputs))
    last: dict[str, int] = {}
    bound: dict[str, int] = {}
    for number, each in enumerate(statements):
        unread = each.old if isinstance(each, Reuse) and each.is_fresh else None
        used = [name for name in each.reads if name != unread]
        last |= dict.fromkeys(used + each.binds, number)
        bound |= dict.fromkeys(each.binds, number)
    settled = dict(last)
    for alias, base in reversed(aliases):
        settled[base] = max(settled[base], settled[alias])
    for alias, base in aliases:
        settled[alias] = settled[base]
    found: list[tuple[CodeType, list[str]] | None] = []
    for position, result in enumerate(results):
        code, reads = _expression(result), _read(result)
        buffers = [name for name in reads if name.startswith("buf") and name in last]
        number = len(statements)
        if position in range(len(results))[saved] and len(buffers) == 1:
            number = max(settled[buffers[0]], *(bound[name] for name in reads if name in bound))
            statements[number].saves.append((position, code))
        found.append((code, reads) if number == len(statements) else None)
        last |= {name: max(last[name], number) for name in reads if name in last}
    for name in (name for name in last if name in bound and last[name] < len(statements)):
        statements[last[name]].frees.append(name)
    return found


def _check_calls(*nodes: ast.AST) -> None:
    calls = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call))
    if not all(_PLAIN.fullmatch(ast.unparse(call.func)) for call in calls):
        raise NotUnderstood


def _call_in(node: ast.stmt) -> ast.Call:
    call: ast.Call = node.value  # type: ignore[attr-defined]
    return call


def _callee(node: ast.stmt) -> str:
    value = getattr(node, "value", None)
    return ast.unparse(value.func) if isinstance(value, ast.Call) else ""


def _names(node: ast.AST, context: type) -> list[str]:
    found = (n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context))
    return [each.id for each in sorted(found, key=lambda n: (n.lineno, n.col_offset))]


def _read(node: ast.AST) -> list[str]:
    return _names(node, ast.Load)


def _bound(node: ast.AST) -> list[str]:
    return _names(node, ast.Store)


def _compiled(node: ast.stmt) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Module([node], [])), "<inductor>", "exec")


def _expression(node: ast.expr) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Expression(node)), "<inductor>", "eval")


def _tuple(items: Sequence[ast.expr]) -> CodeType:
    return _expression(ast.Tuple(list(items), ast.Load()))
