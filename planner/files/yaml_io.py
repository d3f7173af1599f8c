"""Read YAML as people save it, safely, and write files whole or not at all."""

import os
import re
import secrets
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes
from pydantic import ValidationError

from passes.ir import PathLike
from passes.ir.errors import PlannerError

MAX_FILE_BYTES = 32 << 20
MAX_DEPTH = 32
MAX_NODES = 2_000_000
"""Counted with aliases expanded."""

_BaseLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_yaml(path: PathLike) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        if (decoded := from_bytes(content, threshold=1).best()) is None:
            raise ValueError("it is not text")
        text = str(decoded).rstrip("\x1a")
        text = re.sub(r"(?m)^(```|~~~)[`~]*[ \w]*(?=\r?$)", "", text)  # A pasted Markdown fence.
        _check_limits(text)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except OSError as error:
        raise PlannerError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "start any token" in str(error.problem) else ""
        raise PlannerError(
            f"{path}{line} is not plain, valid YAML: {error.problem}.{hint}"
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise PlannerError(f"Cannot read {path}: {error}.") from error
    if len(documents) != 1 or not isinstance(documents[0], dict):
        found = "is empty" if not documents else "must hold one YAML mapping of names to values"
        raise PlannerError(f"{path} {found}.")
    return documents[0]


def check_format(document: dict[str, Any], path: PathLike, newest: int) -> None:
    version = document.get("format")
    if type(version) is not int or version < 1:
        raise PlannerError(f"{path} needs a format version, such as `format: {newest}`.")
    if version > newest:
        raise PlannerError(
            f"{path} has format {version}, and this release reads up to {newest}. "
            "Upgrade torch-memory-planner."
        )


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    got = "" if fault["type"] == "missing" else f" (got {repr(fault['input'])[:60]})"
    return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}{got}".removeprefix(": ")


def write_text(path: PathLike, text: str) -> None:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        if Path(path).exists() and not Path(path).is_file():  # Such as /dev/stdout.
            Path(path).write_text(text, encoding="utf-8")
            return
        try:
            draft.write_text(text, encoding="utf-8", newline="\n")
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PlannerError(f"Cannot write {path}: {error.strerror}.") from error


def _check_limits(text: str) -> None:
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    nodes = 0
    for event in yaml.parse(text, _BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes))
            sizes[event.anchor] = MAX_NODES  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = nodes - start
        nodes += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
        if nodes > MAX_NODES:
            raise ValueError(f"with aliases expanded it has over {MAX_NODES:,} items, the limit")


class _Loader(_BaseLoader):  # type: ignore[misc]
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, True)
        except yaml.YAMLError:
            raise
        except Exception as error:  # PyYAML's constructors take for granted that a value suits.
            problem = f"a value is not of the type {node.tag.rpartition(':')[2][:30]!r}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        """Keys are text, even `0` or `on`, and a repeated one is an error."""
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = f"the key {str(key.value)[:60]!r} is repeated or is not text"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}
