"""Digests of an outside trainer's script, and of the user's modules that it imports.

A script has not run to its end when its run is opened, so it is read and not looked at live.
Definitions that nothing names are left out, as are the literals that only say which repeat a run
is and where it goes.
"""

import ast
import functools
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import NamedTuple

from rollbook.digests import code_digest, compared_value, json_digest
from rollbook.mutations import changed_paths, functions_in, is_seed
from rollbook.references import is_named_file
from rollbook.reloading import edited_since_compiled
from rollbook.runs.literals import blank_bookkeeping, is_env_id, take_literals
from rollbook.sources import (
    DEFINITIONS,
    bytecode_digest,
    digest_of,
    effective_nodes,
    imported_files,
    is_pure,
    is_users_file,
    last_name,
    normal_form,
    parsed,
    source_of,
    text_of,
)

SCRIPT = "the script"
# These two count only for a run whose envs, or whose settings, do not say the same.
ENV_LITERALS = "the script's env ids"
BUDGET_LITERALS = "the script's step budget"

_LOOK_UP_NAMES = {"globals", "locals", "eval", "exec", "getmembers", "import_module"}
_ANY_NAME = "*"


class _Statement(NamedTuple):
    digest: str
    defines: frozenset[str]  # Empty if it counts whether or not anything names it.
    mentions: frozenset[str]
    env_ids: list[str]
    budgets: list[str]


class _File(NamedTuple):
    statements: list[_Statement]
    imports: list[str]


_files: dict[tuple[str, bool], tuple[object, _File]] = {}


def script_digests() -> tuple[dict[str, str], list[str]]:
    """The digests by name, and the files that they are of."""
    with suppress(OSError, RecursionError):  # A run must not fail for code that cannot be read.
        return _script_digests()
    return {}, []


def _script_digests() -> tuple[dict[str, str], list[str]]:
    frames = _users_frames()
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    top = next((f for f in frames if f.f_globals is main and f.f_code.co_name == "<module>"), None)
    if top and "__file__" not in main and sys.argv[:1] != ["-c"]:
        return _cell_digests(top), []
    if top is None and is_users_file(file := main.get("__file__") or "<frozen>"):
        script = file  # The run is opened in a thread, or in a process that was spawned.
    elif frames:  # The program may be a library's, which has called the user's code.
        script = (top or frames[0]).f_code.co_filename
    else:
        return {}, []
    modules = _users_modules()
    reached = _reached(script, modules, top.f_code if top else None)
    digests = _digests(reached, script)
    for file, module in modules.items():  # Those that a config file names, say.
        plain = type(getattr(module, "__loader__", None)) is SourceFileLoader
        if file not in reached and plain and not is_named_file(module):
            # It may use definitions that the script does not, in the files that both import.
            shared = (each for each in _read(file, module, None, False).imports if each in reached)
            whole = (_read(each, modules.get(each), None, False) for each in (file, *shared))
            digests[_short_name(file)] = json_digest(
                [s.digest for f in whole for s in f.statements]
            )
    # Of two files with one name, neither can be set against another run's.
    names = Counter(map(_short_name, {*modules, *reached} - {script}))
    return {name: each for name, each in digests.items() if names[name] < 2}, [script]


def _users_frames() -> list[FrameType]:
    """Outermost first."""
    frames, frame = [], sys._getframe().f_back
    while frame:
        frames += [frame] * is_users_file(frame.f_code.co_filename)
        frame = frame.f_back
    return frames[::-1]


def _users_modules() -> dict[str, ModuleType]:
    found: dict[str, ModuleType] = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and file.endswith(".py") and is_users_file(file):
            found |= {} if name in ("sitecustomize", "usercustomize") else {file: module}
    return found


@functools.lru_cache(4096)
def _short_name(file: str) -> str:
    """Its path from the top of its package."""
    top = Path(file).parent
    while (top / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    return Path(file).relative_to(top).as_posix()


def _digests(reached: dict[str, list[_Statement]], script: str) -> dict[str, str]:
    digests = {
        SCRIPT if file == script else _short_name(file): json_digest([s.digest for s in statements])
        for file, statements in reached.items()
    }
    everything = [each for statements in reached.values() for each in statements]
    digests[ENV_LITERALS] = json_digest([text for each in everything for text in each.env_ids])
    digests[BUDGET_LITERALS] = json_digest([text for each in everything for text in each.budgets])
    return digests


def _reached(
    start: str, modules: dict[str, ModuleType], code: CodeType | None
) -> dict[str, list[_Statement]]:
    """The statements of a file and of those that it imports, less definitions that none names."""
    files = {start: _read(start, modules.get(start), code, True)}
    waiting = list(files[start].imports)
    while waiting:
        if (file := waiting.pop(0)) not in files:
            files[file] = _read(file, modules.get(file), None, False)
            waiting += files[file].imports
    # If the file's own top level is not what runs, any of its definitions may be.
    own = (name for each in files[start].statements for name in each.defines if name[0] != "*")
    names = set() if code else set(own)

    def counts(file: str, statement: _Statement) -> bool:
        module = _short_name(file).removesuffix(".py").removesuffix("/__init__").split("/")[-1]
        whole = _ANY_NAME in names or (f"*{module}" in names and file != start)
        return whole or not statement.defines or not names.isdisjoint(statement.defines)

    left = [(name, statement) for name, file in files.items() for statement in file.statements]
    while found := [statement for file, statement in left if counts(file, statement)]:
        left = [each for each in left if not counts(*each)]
        names.update(*(statement.mentions for statement in found))
    return {name: [s for s in file.statements if counts(name, s)] for name, file in files.items()}


def _read(file: str, module: ModuleType | None, code: CodeType | None, as_script: bool) -> _File:
    """A loaded file is read once, so that an edit made while it runs does not count."""
    version = code or getattr(module, "__spec__", None) or module or text_of(file)
    known, found = _files.get((file, as_script), (None, None))
    if found is None or not (known is version or (isinstance(known, str) and known == version)):
        tree = parsed(text_of(file)) or ast.Module([], [])
        imports, scope = imported_files(tree, file), getattr(module, "__dict__", {})
        try:
            if code and not source_of(code).twin(code):
                statements = [_opaque(bytecode_digest(code))]
            elif module and not code and _is_stale(module, tree):
                live = code_digest({k: v for k, v in scope.items() if not k.startswith("__")})
                statements = [_opaque(live.digest if live else json_digest(_constants(module)))]
            else:
                statements = list(_statements(tree, scope, as_script))
        except RecursionError:  # As from a generated formula with hundreds of terms.
            statements = [_opaque(digest_of(text_of(file)))]
        found = _File(statements, imports)
        _files[file, as_script] = version, found
    return found


def _opaque(digest: str) -> _Statement:
    return _Statement(digest, frozenset(), frozenset([_ANY_NAME]), [], [])


def _constants(module: ModuleType) -> dict[str, object]:
    plain = bool | int | float | str
    return {k: v for k, v in vars(module).items() if isinstance(v, plain) and k[:2] != "__"}


def _is_stale(module: ModuleType, tree: ast.Module) -> bool:
    """Whether the file has been edited since it was imported, in a way that matters."""
    file = str(module.__file__)
    if type(module.__loader__) is not SourceFileLoader:  # It may compile files in its own way.
        return False
    members = list(vars(module).values())
    own_classes = (m for m in members if type(m) is type and m.__module__ == module.__name__)
    members += [member for kind in own_classes for member in vars(kind).values()]
    functions = [f for m in members for f in functions_in(m) if f.__code__.co_filename == file]
    if not all(source_of(each.__code__).twin(each.__code__) for each in functions):
        return True
    if not edited_since_compiled(Path(file)):
        return False
    pairs = [
        (node.value, vars(module).get(last_name(node.targets[0])))
        for node in tree.body
        if isinstance(node, ast.Assign)
    ]
    for function in functions:
        node = source_of(function.__code__).node(function.__code__)
        pairs += zip(node.args.defaults if node else (), function.__defaults__ or (), strict=False)
    return any(isinstance(node, ast.Constant) and node.value != value for node, value in pairs)


def _cell_digests(frame: FrameType) -> dict[str, str]:
    """A notebook's cell, and what it uses of the cells before it, as that stands now."""
    scope, tree = frame.f_globals, parsed(text_of(frame.f_code.co_filename))
    if tree is None or not tree.body:  # It was typed in or piped, and Python kept no source.
        statements = [_opaque(bytecode_digest(frame.f_code))]
        free = {n for n in frame.f_code.co_names if isinstance(scope.get(n), FunctionType)}
    else:
        statements = list(_statements(tree, scope, True))
        names = [node for node in effective_nodes(tree) if isinstance(node, ast.Name)]
        free = {node.id for node in names} - {path[0] for path in changed_paths(tree)}
        free -= {node.id for node in names if not isinstance(node.ctx, ast.Load)}
        free -= {node.name for node in tree.body if isinstance(node, DEFINITIONS)}
    mentioned = frozenset().union(*(each.mentions for each in statements))
    used = {}
    for name in sorted(name for name in free & scope.keys() if not is_seed(name)):
        if isinstance(value := scope[name], ModuleType):
            own = (
                vars(value) if is_users_file(getattr(value, "__file__", None) or "<frozen>") else {}
            )
            used[name] = {key: own[key] for key in sorted(mentioned & own.keys())}
        elif not is_env_id(value):
            used[name] = value
        else:
            statements.append(_Statement("", frozenset(), frozenset(), [str(value)], []))
    found = code_digest(used)
    earlier = found.digest if found else json_digest(compared_value(used))
    return _digests({"": statements}, "") | {"the notebook's earlier cells": earlier}


def _statements(
    tree: ast.Module, scope: Mapping[str, object], as_script: bool
) -> Iterator[_Statement]:
    blank_bookkeeping(tree, scope)
    for node in tree.body:
        is_main = isinstance(node, ast.If) and normal_form(node.test).count("'__main__'")
        if (is_main and not as_script) or normal_form([node]) == "[]":
            continue
        if isinstance(node, ast.Import | ast.ImportFrom):  # Each name by itself.
            for alias in node.names:
                bound = {(alias.asname or alias.name).partition(".")[0]} - {"*"}
                text = f"{getattr(node, 'module', '')} {alias.name} {alias.asname}"
                last = alias.name.rpartition(".")[2]
                yield _Statement(digest_of(text), frozenset(bound), frozenset([last]), [], [])
                if alias.asname:
                    yield _Statement(
                        "", frozenset([f"*{alias.asname}"]), frozenset([f"*{last}"]), [], []
                    )
            continue
        env_ids, budgets = take_literals(node)
        mentions = frozenset(_mentions(node))
        yield _Statement(digest_of(normal_form(node)), _defines(node), mentions, env_ids, budgets)


def _defines(node: ast.stmt) -> frozenset[str]:
    if isinstance(node, DEFINITIONS):  # Any other decorator may put it in a registry.
        decorators = (last_name(getattr(each, "func", each)) for each in node.decorator_list)
        return frozenset([node.name] if set(decorators) <= {"dataclass", "jit"} else [])
    if isinstance(node, ast.Assign | ast.AnnAssign) and is_pure(node):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if all(isinstance(each, ast.Name) for each in targets):
            return frozenset(map(last_name, targets))
    return frozenset()


def _mentions(tree: ast.AST) -> Iterator[str]:
    """`*name` stands for all of a module that is used as a whole, as in `getattr(models, name)`."""
    nodes = list(effective_nodes(tree))
    dotted = {n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr != "__dict__"}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute):
            name = last_name(node)
            yield from (name, f"*{name}") if node not in dotted else (name,)
            if name in _LOOK_UP_NAMES and (isinstance(node, ast.Name) or name != "eval"):
                yield _ANY_NAME
        elif isinstance(node, ast.alias):
            yield node.name.rpartition(".")[2]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\w+", node.value[:200])  # As in "envs:Maze".
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == "sys.modules":
            yield _ANY_NAME


def git_commit(files: Sequence[str], digests: dict[str, str]) -> str | None:
    """That of the repository around the first of these files, or else around the working folder."""
    with suppress(OSError):
        folder = next((Path(file).parent for file in files if Path(file).is_file()), Path())
        return _commit(folder.resolve(), json_digest(digests))
    return None


@functools.lru_cache(64)
def _commit(folder: Path, _: str) -> str | None:
    """Asked again once the code has changed."""
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    with suppress(subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        asked = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=10, check=False
        )
        return asked.stdout.strip() or None
    return None
