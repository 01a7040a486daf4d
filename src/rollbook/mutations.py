"""Which variables and attributes are settings, and which are state, going by the code.

`self.r = r` in a constructor is a setting. It is state if `step` writes to it, and volatile if
it comes from a seed, a random draw or the clock. Only settings may tell two objects apart.
"""

import ast
import dis
import functools
import inspect
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple, cast

from rollbook.sources import (
    DEFINITIONS,
    called_name,
    code_of,
    is_pure,
    is_users_file,
    last_name,
    nested_codes,
    node_of,
    normal_form,
    source_of,
)

Names = frozenset[str]
VOLATILE = "?"  # Among the sources of a value that differs from one run to the next.
FILE = "<file>"  # Among the sources of a value that was read from a file.
CONSTRUCTORS = "__init__", "__post_init__"
_SEED = re.compile(
    r"_*((env|random|np|numpy|torch|base|global|run)_)?(seeds?|rng)|_*np_random(_seed)?|random_state",
    re.IGNORECASE,
)
_VOLATILE_NAMES = {
    *("random", "default_rng", "rand", "randn", "randint", "randrange", "randperm", "urandom"),
    *("choice", "uniform", "shuffle", "sample", "gauss", "secrets", "uuid", "uuid1", "uuid4"),
    *("time", "time_ns", "perf_counter", "monotonic", "datetime", "strftime", "next", "id", "hash"),
    *("tempfile", "mkdtemp", "getpid", "getcwd", "cwd", "socket", "cpu_count", "is_available"),
    *("environ", "getenv", "gethostname"),
}
_READS = re.compile(r"open|(safe_|im)?(load|read)(txt|lines?|mat|_[a-z]+)?|genfromtxt|fromfile")
_MUTATORS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put", "fill"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate"),
}
_MUTATE_THEIR_ARGUMENT = {"next", "shuffle", "copyto", "heappush", "heappop"}
_CONVERSIONS = {"float", "int", "bool", "str", "tuple", "list", "dict", "array", "asarray"}
_CONVERSIONS |= {"float32", "float64", "copy", "deepcopy", "Path"}
_ARITHMETIC = {ast.Mult: operator.mul, ast.Div: operator.truediv}
_PLAIN_BASES = {
    "builtins",
    "typing",
    "abc",
    "gymnasium.core",
    "gym.core",
    "torch.nn.modules.module",
}


def is_seed(name: str) -> bool:
    """Whether it names the run's seed or generator. A `maze_seed` chooses the task, so is not."""
    return bool(_SEED.fullmatch(name))


class Effects(NamedTuple):
    own: Names  # The attributes of its first argument that a function changes.
    others: Names  # The outer variables, and the attributes of anything else, that it changes.
    mentions: Names


@functools.lru_cache(8192)
def effects_of(code: CodeType) -> Effects:
    codes = list(nested_codes(code))
    mentions = frozenset(name for each in codes for name in each.co_names)
    steps = [step for each in codes for step in dis.get_instructions(each)]
    others = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    others |= {s.argval for s in steps if s.opname == "STORE_DEREF"} & set(code.co_freevars)
    if (node := node_of(code)) is None:
        stored = frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")
        return Effects(stored, frozenset(others), mentions)
    local = {name for each in codes for name in (*each.co_varnames, *each.co_cellvars)}
    own: set[str] = set()
    for root, *attributes in changed_paths(node):
        if code.co_argcount and root == code.co_varnames[0] and attributes[:1] != ["__class__"]:
            own.update(attributes[:1])
            others.update(attributes[1:][-1:])
        else:
            others.update(attributes[-1:] or {root} - local)
    return Effects(frozenset(own), frozenset(others), mentions)


def changed_paths(tree: ast.AST) -> Iterator[list[str]]:
    """`["self", "grid"]` for `self.grid[0] = 1`, and also for `row = self.grid[0]; row.pop()`."""
    aliases: dict[str, list[list[str]]] = defaultdict(list)
    changed: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            pairs = [pair for target in node.targets for pair in paired(target, node.value)]
        elif isinstance(node, ast.For | ast.comprehension):
            wrapped = node.iter.args if isinstance(node.iter, ast.Call) else []
            pairs = [p for each in (node.iter, *wrapped) for p in paired(node.target, each)]
        else:
            pairs = []
        for target, value in pairs:
            if isinstance(target, ast.Name) and (path := _path(value))[0]:
                aliases[target.id].append(path)
        changed += _changed_by(node)
    for root, *attributes in map(_path, changed):
        yield [root, *attributes]
        yield from ([*alias, *attributes] for alias in aliases.get(root, ()))


def _changed_by(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return [node]
    if not isinstance(node, ast.Call):
        return []
    name, found = called_name(node), [each.value for each in node.keywords if each.arg == "out"]
    in_place = name in _MUTATORS or (name.endswith("_") and not name.startswith("_"))
    if in_place and isinstance(node.func, ast.Attribute):
        found.append(node.func.value)
    if name == "setattr" and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
        found.append(ast.Attribute(node.args[0], str(node.args[1].value)))
    return [*found, *node.args[: name in _MUTATE_THEIR_ARGUMENT]]


def _path(node: ast.AST) -> list[str]:
    """The variable and the attributes that lead to a value. The first is empty for any other."""
    if isinstance(node, ast.Attribute):
        return [*_path(node.value), node.attr]
    if isinstance(node, ast.Subscript | ast.Starred):
        return _path(node.value)
    return [node.id if isinstance(node, ast.Name) else ""]


def paired(target: ast.AST, value: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, value
    elif isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
        for pair in zip(target.elts, value.elts, strict=True):
            yield from paired(*pair)
    else:
        for each in target.elts:
            yield from paired(each, ast.Starred(cast(ast.expr, value)))


class _Flow:
    """Follows a block from top to bottom, noting what each variable's value comes from."""

    def __init__(self, scope: Mapping[str, object], kind: type | None = None, this: str = ""):
        self.sources: dict[str, set[str]] = defaultdict(set)  # Attributes are under ".name".
        self.values: dict[str, list[ast.AST | None]] = defaultdict(list)
        self.passed_up: set[str] = set()  # To a base class's constructor.
        self.unstable: Names = frozenset()  # More names of what is volatile, such as counters.
        self._scope, self._kind, self._this = scope, kind, this

    def follow(self, block: Sequence[ast.AST], context: frozenset[str] = frozenset()) -> None:
        for node in block:
            if isinstance(node, DEFINITIONS):
                self._assign(ast.Name(node.name), None, context | self._of(node))
            elif hasattr(node, "body") or hasattr(node, "cases"):
                head = next(
                    (getattr(node, n) for n in ("test", "iter", "subject") if hasattr(node, n)),
                    None,
                )
                heads = [head] if head else getattr(node, "items", ())  # As in `with open(...)`.
                inner = context.union(*map(self._of, heads))
                for target, _ in (
                    paired(node.target, node.iter) if isinstance(node, ast.For) else ()
                ):
                    self._assign(target, None, inner)
                for part in ("body", "cases", "handlers", "orelse", "finalbody"):
                    self.follow(getattr(node, part, ()), inner)
            else:
                self._statement(node, context)

    def _statement(self, node: ast.AST, context: frozenset[str]) -> None:
        for call in (each for each in ast.walk(node) if isinstance(each, ast.Call)):
            given = context | self._of(call)
            if called_name(call) in CONSTRUCTORS:
                self.passed_up |= given
            elif self._kind and _path(call.func)[:-1] == [self._this]:
                for name in reached_effects(self._kind, frozenset([called_name(call)])).own:
                    self._assign(ast.Attribute(ast.Name(self._this), name), None, given)
            for changed in _changed_by(call):
                self._assign(changed, None, given)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            pairs = [pair for target in targets for pair in paired(target, node.value)]
            for (target, value), sources in [(pair, self._of(pair[1])) for pair in pairs]:
                whole = not context and not isinstance(node, ast.AugAssign)
                self._assign(target, value if whole else None, context | sources)

    def _key(self, node: ast.AST) -> str:
        root, *attributes = _path(node)
        return f".{attributes[0]}" if root == self._this and attributes else root

    def _assign(self, target: ast.AST, value: ast.AST | None, sources: Iterable[str]) -> None:
        key = self._key(target)
        self.sources[key].update(sources)
        whole = not isinstance(target, ast.Subscript) and last_name(target) == key.lstrip(".")
        self.values[key].append(value if whole else None)

    def _of(self, tree: ast.AST) -> frozenset[str]:
        nodes = list(ast.walk(tree))
        variables = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute)]
        found = set().union(*(self.sources.get(self._key(node), ()) for node in variables))
        if isinstance(tree, ast.Lambda | ast.FunctionDef):  # It draws nothing until it is called.
            return frozenset(found)
        # A variable called `time` is known by its own sources, and not by its name.
        mentions = {
            last_name(node)
            for node in variables
            if is_seed(last_name(node))
            or self._key(node) not in self.sources
            or self._key(node).lstrip(".") != last_name(node)
        }
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            key, name = self._key(call.func), called_name(call)
            if self._kind and key == f".{name}":
                read = reached_effects(self._kind, frozenset([name])).mentions
                found.update(*(self.sources.get(f".{each}", ()) for each in read))
                mentions |= read
            elif isinstance(function := self._scope.get(key), FunctionType):
                mentions |= _mentions_through_calls(function, set())
        found |= {FILE} if any(map(_READS.fullmatch, mentions)) else set()
        volatile = draws(mentions) or mentions & self.unstable
        return frozenset(found | {VOLATILE} if volatile else found)


def draws(mentions: Iterable[str]) -> bool:
    """Whether code with these names may give something else in each run."""
    return any(name in _VOLATILE_NAMES or is_seed(name) for name in mentions)


def _mentions_through_calls(function: FunctionType, seen: set[FunctionType]) -> set[str]:
    if function in seen or not is_users_file(code_of(function).co_filename):
        return set()
    seen.add(function)
    found = set(effects_of(code_of(function)).mentions)
    called = [function.__globals__.get(name) for name in found]
    functions = (each for each in called if isinstance(each, FunctionType))
    return found.union(*(_mentions_through_calls(each, seen) for each in functions))


def global_definitions(function: FunctionType) -> tuple[Mapping[str, str], Names]:
    """How its file defines each of the globals that it names, and which of them are volatile."""
    key = code_of(function), code_of(function).co_filename
    if key not in _globals:
        flow, mentions = _Flow(function.__globals__), effects_of(code_of(function)).mentions
        flow.unstable = frozenset(["__file__"])  # A project's folder may have any name.
        assigned = function.__globals__.keys() & mentions
        flow.follow(
            [each for each in source_of(key[0]).tree.body if not isinstance(each, DEFINITIONS)]
        )
        texts = {name: normal_form(flow.values[name][:1]) for name in assigned}
        _globals[key] = texts, frozenset(n for n in assigned if VOLATILE in flow.sources[n])
    return _globals[key]


_globals: dict[tuple[CodeType, str], tuple[Mapping[str, str], Names]] = {}


def functions_in(member: object) -> list[FunctionType]:
    """Those of a method or a property, beneath any decorators too."""
    parts = (getattr(member, name, None) for name in ("fget", "fset", "__func__", "func"))
    holds = isinstance(member, property | staticmethod | classmethod | functools.cached_property)
    found = [each for each in (parts if holds else [member]) if isinstance(each, FunctionType)]
    inner = (inspect.unwrap(each) for each in found if hasattr(each, "__wrapped__"))
    return [*found, *(each for each in inner if isinstance(each, FunctionType))]


@functools.lru_cache(1024)
def methods_of(kind: type) -> dict[str, list[FunctionType]]:
    found: dict[str, list[FunctionType]] = defaultdict(list)
    for base in kind.__mro__:
        for name, member in (
            vars(base).items() if base.__module__ not in _PLAIN_BASES or _is_exec(base) else ()
        ):
            found[name] += functions_in(member)
    return {name: functions for name, functions in found.items() if functions}


def _is_exec(kind: type) -> bool:
    """A class that is made under `exec` claims to be a builtin."""
    return kind.__module__ == "builtins" and any(map(functions_in, vars(kind).values()))


@functools.lru_cache(4096)
def reached_effects(kind: type, roots: Names) -> Effects:
    """Those of these methods, and of the methods and the user's functions that they name."""
    methods, total = methods_of(kind), Effects(frozenset(), frozenset(), frozenset())
    waiting = [(function, True) for name in roots for function in methods.get(name, ())]
    seen = set()
    while waiting:
        function, is_method = waiting.pop()
        if function in seen:
            continue
        seen.add(function)
        own, others, mentions = effects_of(code_of(function))
        # A plain function may be given the object, or a part of it.
        others |= frozenset() if is_method else own
        total = Effects(total.own | own, total.others | others, total.mentions | mentions)
        for name in mentions.difference(CONSTRUCTORS):
            waiting += ((each, True) for each in methods.get(name, ()))
            called = function.__globals__.get(name)
            if isinstance(called, FunctionType) and is_users_file(code_of(called).co_filename):
                waiting.append((called, False))
    return total


@functools.lru_cache(1024)
def handed_out(kind: type) -> Names:
    """The attributes that its methods pass on or return, so that other code may change them."""
    found: list[ast.AST] = []
    trees = (node_of(code_of(f)) for functions in methods_of(kind).values() for f in functions)
    for node in (each for tree in trees if tree for each in ast.walk(tree)):
        if isinstance(node, ast.Call) and not is_pure(ast.Call(node.func, [], [])):
            found += (*node.args, *(each.value for each in node.keywords))
        elif isinstance(node, ast.Return) and node.value:
            whole = node.value.value if isinstance(node.value, ast.Subscript) else node.value
            found += getattr(whole, "elts", [whole])
    return frozenset(each.attr for each in found if isinstance(each, ast.Attribute))


def public_effects(kind: type) -> Effects:
    public = (name for name in methods_of(kind) if not name.startswith("_"))
    return reached_effects(kind, frozenset([*public, "__call__", "__next__", "__getitem__"]))


@dataclass
class Construction:
    """What a class's constructors do with their parameters. The dicts are by attribute."""

    defaults: dict[str, object] = field(default_factory=dict)  # By parameter, of the used ones.
    kept: dict[str, str] = field(default_factory=dict)  # The parameter that it holds as it came.
    literals: dict[str, object] = field(default_factory=dict)
    sources: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    rebound: set[str] = field(default_factory=set)  # Parameters that a constructor assigns to.
    catch_alls: set[str] = field(default_factory=set)  # Parameters such as `**kwargs`.
    by_user: set[str] = field(default_factory=set)  # Those that the user's own code sets.

    def is_volatile(self, attribute: str) -> bool:
        return VOLATILE in self.sources.get(attribute, ())


@functools.lru_cache(1024)
def construction_of(kind: type) -> Construction:
    found, methods = Construction(), methods_of(kind)
    for function in (f for name in CONSTRUCTORS for f in reversed(methods.get(name, ()))):
        code = code_of(function)
        parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        names = parameters[1:]
        defaults = {each.name: each.default for each in names}
        found.catch_alls |= {each.name for each in names if each.kind is each.VAR_KEYWORD}
        if (node := node_of(code)) is None or isinstance(node, ast.Lambda) or not parameters:
            # With no source, as in a dataclass, an attribute is known by its parameter's name.
            found.kept |= {f"{prefix}{name}": name for name in defaults for prefix in ("", "_")}
            found.defaults |= defaults
            continue
        flow = _Flow(function.__globals__, kind, parameters[0].name)
        flow.sources.update({name: {VOLATILE if is_seed(name) else name} for name in defaults})
        flow.unstable = effects_of(code).others
        flow.sources.update({f".{name}": set(each) for name, each in found.sources.items()})
        flow.follow(node.body)
        _note_attributes(found, flow, defaults, is_users_file(code.co_filename))
        found.rebound |= defaults.keys() & flow.values.keys()
        read = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        own = (read & defaults.keys()) - (flow.passed_up - {*found.kept.values()})
        found.defaults |= {
            name: defaults[name] for name in own | (defaults.keys() & found.defaults)
        }
    return found


def _note_attributes(
    found: Construction, flow: _Flow, parameters: Mapping[str, object], by_user: bool
) -> None:
    for key, values in flow.values.items():
        if not key.startswith("."):
            continue
        name, value = key[1:], values[0] if len(values) == 1 else None
        found.kept.pop(name, None)
        found.literals.pop(name, None)
        found.sources[name] = flow.sources[key]
        found.by_user |= {name} if by_user else set()
        while isinstance(value, ast.Call) and called_name(value) in _CONVERSIONS and value.args:
            value = value.args[0]
        if isinstance(value, ast.Name) and value.id in parameters and value.id not in flow.values:
            found.kept[name] = value.id
        elif value is not None:
            with suppress(ValueError, TypeError, ArithmeticError):
                found.literals[name] = _literal(value)


def _literal(node: ast.AST) -> Any:
    """`ast.literal_eval`, which also works out the like of `12 * math.pi / 180`."""
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        return _ARITHMETIC[type(node.op)](_literal(node.left), _literal(node.right))
    is_pi = isinstance(node, ast.Attribute) and _path(node) in (["math", "pi"], ["np", "pi"])
    return math.pi if is_pi else ast.literal_eval(cast(ast.expr, node))
