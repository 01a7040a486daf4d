"""Live values as stable JSON, and digests of the user's code that they reach.

A function's digest covers its tree, its defaults, and what its closure and its globals hold now. A
class's covers its methods, attributes and bases. Installed libraries are named and not followed.
"""

import argparse
import ast
import dataclasses
import dis
import enum
import functools
import inspect
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rollbook.masking import masked
from rollbook.mutations import (
    attributes_changed,
    is_seed,
    names_changed,
    unstable_globals,
)
from rollbook.references import is_reference, resolve
from rollbook.sources import (
    bytecode_digest,
    digest_of,
    effective_nodes,
    is_users_file,
    is_users_module,
    nested_codes,
    node_of,
    normal_form,
)

JSON = Any  # None, a flag, a number, text, or lists and dicts of those.
MAX_DEPTH = 12
MAX_ITEMS = 1000  # An array with more is stored as a digest.
SAMPLE_BYTES = 1 << 20
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ABSOLUTE = re.compile(r"(?:[A-Za-z]:[\\/]|[\\/]|~/)(?:[^\\/\n(]*[\\/])+(?=[^\\/])")
_NOT_BEHAVIOUR = {"metadata", "render", "render_mode", "close", "spec", "_abc_impl"}


class CodeDigest(NamedTuple):
    name: str
    digest: str
    files: list[str]


def stored_value(value: object) -> JSON:
    """Any setting as JSON that is the same in every process: no addresses, and no secrets."""
    return masked(_Values(comparing=False).of(value))


def compared_value(value: object) -> JSON:
    """As `stored_value`, in one spelling: 1.0 is 1, and an absolute path is its short name."""
    return masked(_Values(comparing=True).of(value))


def json_digest(value: JSON) -> str:
    return digest_of(json.dumps(value, sort_keys=True))


def code_digest(code: object) -> CodeDigest | None:
    """For a function, class, object or reference. None if it holds no code of the user's."""
    if isinstance(code, str):
        code = resolve(code) if is_reference(code) else None
    walk = _Walk()
    described = walk.of(code)
    if not walk.parts:
        return None
    while isinstance(code, functools.partial):
        code = code.func
    name = getattr(code, "__name__", None) or getattr(code, "name", None)
    name = name if isinstance(name, str) else type(code).__name__
    return CodeDigest(name, json_digest([described, walk.parts]), walk.files)


def file_digest(path: str) -> str | None:
    """From a file's size and both its ends, which is quick for one of any size."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                start, size = file.read(SAMPLE_BYTES), file.seek(0, os.SEEK_END)
                file.seek(max(size - SAMPLE_BYTES, 0))
                return digest_of(b"%d" % size + start + file.read())
    return None


def short_paths(value: JSON) -> JSON:
    """Absolute paths without their folders, which differ from one machine to the next."""
    if isinstance(value, list):
        return list(map(short_paths, value))
    if not isinstance(value, str) or not (folders := _ABSOLUTE.match(value)):
        return value
    parts = re.split(r"[\\/]", folders[0])
    # Every run has a `checkpoints/best`, so that is known by its run's name.
    kept = parts[-3:] if parts[-2] == "checkpoints" else []
    return "/".join(kept) + value[folders.end() :]


def is_users_class(kind: type) -> bool:
    if not is_users_module(kind.__module__):
        # Under `exec` a class may claim to be a builtin. Its methods know better.
        methods = (each for each in vars(kind).values() if isinstance(each, FunctionType))
        return kind.__module__ == "builtins" and any(map(_is_users_function, methods))
    return True


def _is_users_function(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    if file.startswith("<") and function.__module__:  # A library's dataclass has such methods.
        return is_users_module(function.__module__)
    return is_users_file(file)


def library_name(code: object) -> str:
    """Its package and its name. Libraries move things between their modules."""
    package = str(getattr(code, "__module__", None) or "").partition(".")[0]
    name = getattr(code, "__qualname__", None) or getattr(code, "__name__", type(code).__name__)
    return f"{package}.{name}".removeprefix("builtins.").lstrip(".").replace(".<locals>", "")


def spelled(name: str, arguments: Mapping[str, JSON]) -> str:
    """As a call would be written."""
    return f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})" if arguments else name


class _Values:
    """Turns values into JSON. Code becomes its name and its digest."""

    def __init__(self, *, comparing: bool):
        self._comparing = comparing
        self._open: list[int] = []

    def of(self, value: object) -> JSON:
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}"
        if isinstance(value, np.generic):
            value = (
                float(str(value)) if self._comparing and value.dtype.kind == "f" else value.item()
            )
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, float):
            if not math.isfinite(value):
                return str(value)
            return int(value) if self._comparing and value.is_integer() else float(value)
        if isinstance(value, str | os.PathLike):
            text = str(value if isinstance(value, str) else os.fspath(value))
            return short_paths(text) if self._comparing else text
        if id(value) in self._open or len(self._open) > MAX_DEPTH:
            return f"<{type(value).__name__}>"
        self._open.append(id(value))
        try:
            return self._compound(value)
        except Exception:  # An object's own methods may raise anything.
            return f"<{type(value).__name__}>"
        finally:
            self._open.pop()

    def _compound(self, value: Any) -> JSON:
        if isinstance(value, type | FunctionType | MethodType | ModuleType | functools.partial):
            return self._code(value)
        if isinstance(value, Mapping):
            return {self._key(key): self.of(item) for key, item in value.items()}
        if isinstance(value, list | tuple) or type(value).__name__ == "ListConfig":
            return [self.of(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((self.of(item) for item in value), key=json.dumps)
        if hasattr(type(value), "tolist"):
            return self._array(value)
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            return self.of(vars(value))
        if dataclasses.is_dataclass(value):
            fields = {
                each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)
            }
            return self._object(value, fields) if callable(value) else self._fields(value, fields)
        if inspect.isroutine(getattr(value, "__dict__", {}).get("__wrapped__")):  # As from `jit`.
            return self.of(value.__wrapped__)
        if inspect.isroutine(value) or isinstance(value, np.ufunc):
            return library_name(value)
        for method in ("model_dump", "to_dict"):  # Pydantic, ml_collections, RLlib and others.
            if callable(getattr(type(value), method, None)):
                return self.of(getattr(value, method)())
        return self._object(value, None)

    def _key(self, key: object) -> str:
        return key if isinstance(key, str) else str(self.of(key))

    def _array(self, value: Any) -> JSON:
        if math.prod(getattr(value, "shape", ())) <= MAX_ITEMS:
            return self.of(value.tolist())
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        # The last bits of a float may differ between machines.
        data = array.astype(np.float32) if array.dtype.kind == "f" else array
        held = json.dumps(self.of(array.tolist())) if array.dtype.kind == "O" else data.tobytes()
        return f"array{list(array.shape)}@{digest_of(held)[:8]}"

    def _fields(self, value: object, fields: Mapping[str, object]) -> JSON:
        return self.of(fields)

    def _object(self, value: object, fields: Mapping[str, object] | None) -> JSON:
        kind: type = value.__class__
        own = is_users_class(kind)
        name = self._code(kind) if own else kind.__name__
        if fields is None and (kind.__module__.startswith("numpy.random") or _is_live(value)):
            return f"<{name}>"
        if fields is None and kind.__module__.startswith("torch.nn"):
            return " ".join(str(value).split())
        fields = settings_of(value) if fields is None else fields
        if not fields and not own and " at 0x" not in (text := str(value)):
            return _ADDRESS.sub("", text)
        return spelled(name, {key: self.of(item) for key, item in fields.items()})

    def _code(self, code: Any) -> JSON:
        if isinstance(code, functools.partial):
            given = {str(n): each for n, each in enumerate(code.args)} | code.keywords
            return spelled(str(self.of(code.func)), self.of(given))
        if isinstance(code, MethodType):
            return f"{self.of(code.__self__)}.{code.__name__}"
        if isinstance(code, ModuleType):
            return code.__name__
        if is_users_class(code) if isinstance(code, type) else _is_users_function(code):
            return self._users_code(code)
        # A library's schedule is a closure, and its numbers are in there.
        held = closure_of(code) if isinstance(code, FunctionType) else {}
        return spelled(library_name(code), self.of(held))

    def _users_code(self, code: type | FunctionType) -> JSON:
        found = code_digest(code)
        assert found is not None
        held = closure_of(code) if isinstance(code, FunctionType) else {}
        numbers = {k: v for k, v in held.items() if type(v) in (int, float) and not is_seed(k)}
        unchanged = numbers.keys() - names_changed(code.__code__) if numbers else ()  # type: ignore[union-attr]
        shown = {name: numbers[name] for name in sorted(unchanged)}
        return f"{spelled(code.__name__.strip('<>'), shown)}@{found.digest[:8]}"


def _is_live(value: object) -> bool:
    """An env, a model, a run or a file is state through and through."""
    kind = value.__class__
    pairs = ("step", "reset"), ("learn", "predict"), ("flush", "close"), ("getstate", "seed")
    pairs += (("debug", "warning"), ("acquire", "release"))  # type: ignore[assignment]
    return any(hasattr(kind, first) and hasattr(kind, second) for first, second in pairs)


def settings_of(value: object) -> dict[str, object]:
    """An object's attributes, less those that its methods change."""
    kind: type = value.__class__
    own = dict(getattr(value, "__dict__", {}))
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    own |= {n: getattr(value, n) for n in slots if not n.startswith("__") and hasattr(value, n)}
    changed = attributes_changed(kind)
    names = own.keys() - changed
    if not is_users_class(kind) and "__init__" in dir(kind) and own:
        # A library's object keeps much else. Its constructor says which attributes are settings.
        with suppress(ValueError, TypeError):
            taken = inspect.signature(kind).parameters
            names = {name for name in names if name.lstrip("_") in taken} or {
                name for name in names if not name.startswith("_")
            }
    return {name.lstrip("_"): own[name] for name in sorted(names) if not is_seed(name)}


def closure_of(function: FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    found.pop("__class__", None)
    return found


class _Body(NamedTuple):
    digest: str
    names: frozenset[str]  # Of variables and attributes alike.
    globals: tuple[str, ...]
    imports: tuple[str, ...]


@functools.lru_cache(8192)
def _body(code: CodeType) -> _Body:
    steps = [step for each in nested_codes(code) for step in dis.get_instructions(each)]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imports = tuple(sorted({step.argval for step in steps if step.opname == "IMPORT_NAME"}))
    names = {name for each in nested_codes(code) for name in (*each.co_names, *each.co_freevars)}
    if (node := node_of(code)) is None:
        return _Body(bytecode_digest(code), frozenset(names), tuple(sorted(loaded)), imports)
    body = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
    used = {
        getattr(each, "id", None) or getattr(each, "attr", None) or getattr(each, "name", None)
        for statement in body
        for each in effective_nodes(statement)
    }
    # Defaults are taken by their values, and decorators by what they made.
    text = normal_form([str(inspect.getargs(code)), *body])
    return _Body(digest_of(text), frozenset(names & used), tuple(sorted(loaded & used)), imports)


class _Walk(_Values):
    """Follows values into the user's code, and lists each function and class that it reaches."""

    def __init__(self) -> None:
        super().__init__(comparing=True)
        self.parts: list[JSON] = []
        self.files: list[str] = []
        self._numbers: dict[int, int] = {}
        self._kept: list[object] = []  # So that no id is used twice.

    def _users_code(self, code: type | FunctionType) -> JSON:
        if id(code) not in self._numbers:
            number = self._numbers[id(code)] = len(self.parts)
            self.parts.append(None)
            self._kept.append(code)
            opened, self._open = self._open, []
            part = self._class(code) if isinstance(code, type) else self._function(code)
            self.parts[number], self._open = masked(part), opened
        return f"#{self._numbers[id(code)]}"

    def _fields(self, value: object, fields: Mapping[str, object]) -> JSON:
        changed = attributes_changed(value.__class__)
        kept = {k: v for k, v in fields.items() if k not in changed and not is_seed(k)}
        return [self._code(value.__class__), self.of(kept)]

    def _class(self, kind: type) -> JSON:
        methods = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
        changed = {name for each in methods for name in names_changed(each.__code__, but="self")}
        members = {}
        for name, member in sorted(vars(kind).items()):
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            elif isinstance(member, property | functools.cached_property):
                member = getattr(member, "fget", None) or getattr(member, "func", None)
            if name in _NOT_BEHAVIOUR or name in changed or is_seed(name):
                continue
            if isinstance(member, FunctionType):
                if _is_generated(member, kind):
                    continue
            elif name.startswith("__") or inspect.isdatadescriptor(member):
                continue
            members[name] = self.of(member)
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            if field.default_factory is not dataclasses.MISSING:
                members[field.name] = self.of(field.default_factory)
        return [[self.of(base) for base in kind.__bases__], members]

    def _function(self, function: FunctionType) -> JSON:
        code, scope = function.__code__, function.__globals__
        body = _body(code)
        self.files.append(code.co_filename)
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        held = {name: value for name, value in closure_of(function).items() if name in body.names}
        unstable = unstable_globals(code) | names_changed(code)
        held |= {name: scope[name] for name in body.globals if name in scope}
        held = {k: v for k, v in held.items() if k not in unstable or _is_code(v)}
        held |= defaults | (function.__kwdefaults__ or {})
        values = {
            name: self._used(held[name], body.names) for name in sorted(held) if not is_seed(name)
        }
        return [body.digest, values, [_imported_later(name) for name in body.imports]]

    def _used(self, value: object, names: frozenset[str]) -> JSON:
        """Of a module or of a script's arguments, only what the function names."""
        is_module = isinstance(value, ModuleType) and is_users_module(value.__name__)
        is_arguments = isinstance(value, argparse.Namespace | SimpleNamespace) or (
            dataclasses.is_dataclass(value) and not callable(value)
        )
        own = vars(value) if (is_module or is_arguments) and hasattr(value, "__dict__") else {}
        if id(value) in self._open or not (is_module or names & own.keys()):
            return self.of(value)
        self._open.append(id(value))
        used = sorted(name for name in names & own.keys() if not is_seed(name))
        found = {name: self._used(own[name], names) for name in used if not name.startswith("__")}
        self._open.pop()
        return found


def _is_code(value: object) -> bool:
    return isinstance(value, type | FunctionType | ModuleType)


def _is_generated(method: FunctionType, kind: type) -> bool:
    """Whether `dataclass` or its like has written it, as each Python does in its own way."""
    if not method.__name__.startswith("__"):
        return False
    made = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    return not _is_users_function(method) or (made and method.__code__.co_filename == "<string>")


def _imported_later(name: str) -> str | None:
    """A module that a function imports when it is called may not be loaded yet."""
    return None
