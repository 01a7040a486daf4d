"""The literals in a script that say which repeat a run is, where it goes, and in which env.

People edit these between runs of one experiment, so they are blanked before a script is digested.
A literal is known by where it goes, as into `seed=` or the first argument of `Run`.
"""

import ast
import re
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType

import gymnasium

from rollbook.masking import masked, masked_text
from rollbook.mutations import is_seed, paired
from rollbook.runs.bookkeeping import is_bookkeeping
from rollbook.sources import (
    called_name,
    code_of,
    effective_nodes,
    is_pure,
    is_users_file,
    is_users_module,
    last_name,
    node_of,
    normal_form,
)

Functions = Mapping[str, ast.FunctionDef]
_ENV_ID = re.compile(r"([\w.-]+/)?[\w.-]+-v\d+")
_BUDGET = re.compile(r"total_(env_)?(time)?(steps|frames)|(num|max)_timesteps", re.IGNORECASE)
_SEEDING = {"manual_seed", "manual_seed_all", "default_rng", "RandomState", "Random", "PRNGKey"}
_SEEDING |= {"seed", "set_seed", "set_random_seed", "seed_everything", "SeedSequence"}
_OPEN_A_RUN = {"Run", "RollbookCallback"}
_RUN_OPTIONS = {"path", "run", "resume", "tensorboard", "sinks", "progress"}
_WRITE_FILES = {"save", "savefig", "savez", "to_csv", "makedirs", "SummaryWriter"}
_LOGGING_OPTIONS = {"verbose", "progress_bar", "tensorboard_log", "tb_log_name", "save_path"}


def is_env_id(value: object) -> bool:
    """`model-v2` has the form of one, but is not registered. EnvPool's begin with a capital."""
    if not (isinstance(value, str) and _ENV_ID.fullmatch(value)):
        return False
    return value in gymnasium.registry or value[0].isupper()


def blank_bookkeeping(tree: ast.Module, scope: Mapping[str, object]) -> None:
    """Takes out seeds, runs' paths, logging options and secrets. `scope` has its globals."""
    functions = _functions_called(tree, scope)
    paths = [path for each in (tree, *functions.values()) for path in _run_paths(each)]
    for call in _calls(tree):
        opens = called_name(call) in _OPEN_A_RUN
        dropped = _LOGGING_OPTIONS | (_RUN_OPTIONS if opens else set())
        call.keywords = [each for each in call.keywords if each.arg not in dropped]
        if opens:
            call.args = call.args[1:]
        elif called_name(call) in _WRITE_FILES:
            call.args = [a for a in call.args if not isinstance(a, ast.Constant | ast.JoinedStr)]
    named = list(_named_values(tree, functions))
    # A part of a path may also choose something, as `name` in f"runs/{name}", if it is read again.
    unread = {node.id for path in paths for node in ast.walk(path) if isinstance(node, ast.Name)}
    unread -= {name for each in (tree, *functions.values()) for name in _reads(each)}
    folders = set(map(_leading_name, paths))
    # Another function's `path=` is not this script's variable of that name.
    others = (c for c in _calls(tree) if called_name(c) not in (*functions, "add_argument"))
    theirs = {keyword.value for call in others for keyword in call.keywords}
    theirs |= {v for node in ast.walk(tree) if isinstance(node, ast.Dict) for v in node.values}
    for name, value in named:
        is_path = name in folders and any("/" in text for text in _texts(value))
        if name and (name in unread or is_path) and value not in theirs and is_pure(value):
            _blank(value)
    seeds = Counter(v.id for name, v in named if is_seed(name) and isinstance(v, ast.Name))
    reads = _reads(tree)
    config: dict[str, object] = dict.fromkeys(name.lower() for name, _ in named)
    for name, value in named:
        is_repeat = (is_seed(name) or 0 < seeds[name] == reads[name]) and _is_numbers(value)
        if is_repeat or _is_option(name.lower(), value, config):
            _blank(value)
        elif isinstance(value, ast.Constant) and isinstance(value.value, str):
            value.value = masked({name: value.value})[name]
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = masked_text(node.value)


def _is_option(name: str, value: ast.AST, others: dict[str, object]) -> bool:
    """Whether it would be bookkeeping in a config. In code, some such names may be an env's."""
    if not isinstance(value, ast.Constant) or name.endswith(
        ("seed", "time", "timestamp", "rank", "pid", "progress")
    ):
        return False
    return is_bookkeeping(name, ChainMap({name: value.value}, others), None)


def take_literals(statement: ast.AST) -> tuple[list[str], list[str]]:
    """Its env ids and its step budgets, which are then blanked."""
    constants = (node for node in effective_nodes(statement) if isinstance(node, ast.Constant))
    env_ids = [node for node in constants if is_env_id(node.value)]
    named = _named_values(statement, {})
    budgets = [value for name, value in named if _BUDGET.fullmatch(name) and _is_numbers(value)]
    texts = list(map(normal_form, env_ids)), list(map(normal_form, budgets))
    for node in (*env_ids, *budgets):
        _blank(node)
    return texts


def _calls(tree: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _reads(tree: ast.AST) -> Counter[str]:
    names = (node for node in effective_nodes(tree) if isinstance(node, ast.Name | ast.Attribute))
    return Counter(last_name(node) for node in names if isinstance(node.ctx, ast.Load))


def _texts(tree: ast.AST) -> list[str]:
    values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [value for value in values if isinstance(value, str)]


def _functions_called(tree: ast.Module, scope: Mapping[str, object]) -> Functions:
    """The user's functions that it defines, or calls from a module or an earlier cell."""
    found = {}
    for call in _calls(tree):
        owner = scope.get(last_name(getattr(call.func, "value", None)))
        is_module = isinstance(owner, ModuleType) and is_users_module(owner.__name__)
        function = (vars(owner) if is_module else scope).get(called_name(call))
        if isinstance(function, FunctionType) and is_users_file(code_of(function).co_filename):
            found[called_name(call)] = node_of(code_of(function))
    found |= {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    return {name: node for name, node in found.items() if isinstance(node, ast.FunctionDef)}


def _run_paths(tree: ast.AST) -> Iterator[ast.expr]:
    for call in (each for each in _calls(tree) if called_name(each) in _OPEN_A_RUN):
        yield from (*call.args[:1], *(each.value for each in call.keywords if each.arg == "path"))


def _leading_name(path: ast.AST) -> str:
    """`out` for `out / "a"`, `Path(args.out)` and `f"{out}/a"`."""
    if isinstance(path, ast.JoinedStr | ast.Call):
        parts = path.values if isinstance(path, ast.JoinedStr) else path.args
        return _leading_name(parts[0]) if parts else ""
    if isinstance(path, ast.FormattedValue | ast.BinOp):
        return _leading_name(path.left if isinstance(path, ast.BinOp) else path.value)
    return last_name(path)


def _named_values(tree: ast.AST, functions: Functions) -> Iterator[tuple[str, ast.AST]]:
    """Each expression that the code gives a name to, in whatever way."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield from (
                (last_name(name), value) for name, value in paired(node.targets[0], node.value)
            )
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield last_name(node.target), node.value
        elif isinstance(node, ast.For | ast.comprehension):
            yield last_name(node.target), node.iter
        elif isinstance(node, ast.keyword):
            yield node.arg or "", node.value
        elif isinstance(node, ast.Dict):
            keys = (str(getattr(key, "value", "")) for key in node.keys)
            yield from zip(keys, node.values, strict=True)
        elif isinstance(node, ast.arguments):
            yield from zip((a.arg for a in node.args[::-1]), node.defaults[::-1], strict=False)
        elif isinstance(node, ast.Call) and node.args:
            yield from _named_arguments(node, functions)


def _named_arguments(call: ast.Call, functions: Functions) -> Iterator[tuple[str, ast.AST]]:
    name, first = called_name(call), call.args[0]
    if name == "add_argument":
        flag = str(getattr(first, "value", "")).lstrip("-").replace("-", "_")
        yield from ((flag, each.value) for each in call.keywords if each.arg == "default")
    elif name in _SEEDING or (name, last_name(getattr(call.func, "value", None))) == (
        "key",
        "random",
    ):
        yield "seed", first
    elif name in functions:
        names = [each.arg for each in functions[name].args.args if each.arg not in ("self", "cls")]
        yield from zip(names, call.args, strict=False)
    elif name == "learn":
        yield "total_timesteps", first


def _is_numbers(tree: ast.AST) -> bool:
    """Whether it is `3`, `[0, 1]`, `range(5)` or the like."""
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    kinds = {type(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return names <= {"range", "int", "list"} and kinds <= {int, float}


def _blank(node: ast.AST) -> None:
    """In place, so that its parent need not be known."""
    vars(node).clear()
    vars(node)["value"] = ...
    node.__class__ = ast.Constant
