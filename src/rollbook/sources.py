"""The syntax tree of the code that is loaded, in a form that is the same on every Python.

A file may have been edited since it was imported. So a function's tree is used only if it compiles
to the function's bytecode. Otherwise the bytecode itself stands in, which tells all edits apart
but is not the same across Python versions.
"""

import __future__

import ast
import bisect
import dis
import functools
import hashlib
import importlib.util
import linecache
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType

from rollbook.reloading import files_of

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores", "type_params", "returns"}
_IGNORED_FIELDS |= {"annotation", "simple"}
_PURE_CALLS = {"len", "str", "repr", "round", "int", "float", "sum", "min", "max", "abs"}
_PURE_CALLS |= {"mean", "std", "item", "format", "join", "summary", "time", "perf_counter"}
_PURE_CALLS |= {"isinstance", "isnan", "isfinite", "any", "all", "contains", "exists"}
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
# Files of Python, of installed libraries and of Rollbook itself are not the user's.
_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("scripts"),
        Path(__file__).parent,
    )
]


def digest_of(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def is_users_file(file: str) -> bool:
    """True also for code with no file, such as a notebook's."""
    if file.startswith("<"):
        return not file.startswith(("<frozen", "<attrs", "<__array"))
    if _INSTALLED.search(file):  # Most are, and resolving a path is slow.
        return False
    path = Path(file).resolve()
    return not _INSTALLED.search(str(path)) and not any(map(path.is_relative_to, _LIBRARY_FOLDERS))


def is_users_module(name: str | None) -> bool:
    own = getattr(sys.modules.get(name or ""), "__dict__", None)
    if own is None or name == "__main__":  # It was run, or loaded from a file by hand.
        return True
    file = own.get("__file__") or next(iter(own.get("__path__", ())), None)
    return isinstance(file, str) and is_users_file(file)


def normal_form(node: object) -> str:
    """A tree as text, without its layout, docstrings, annotations, prints and checks.

    `ast.dump` will not do, since its text changes from one Python to the next.
    """
    if isinstance(node, list):
        return f"[{','.join(normal_form(each) for each in node if not does_nothing(each))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AnnAssign) and node.value:
        node = ast.Assign([node.target], node.value)
    if isinstance(node, ast.JoinedStr):  # Some versions of Python leave empty parts in.
        node = ast.JoinedStr([each for each in node.values if getattr(each, "value", 0) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = ((name, getattr(node, name, None)) for name in sorted(node._fields))
    texts = ((name, normal_form(value)) for name, value in fields if name not in _IGNORED_FIELDS)
    parts = (f"{name}={text}" for name, text in texts if text not in ("None", "[]"))
    return f"{type(node).__name__}({','.join(parts)})"


def does_nothing(node: object) -> bool:
    """Whether a statement is a docstring, `pass`, a plain print, or a check that can only fail."""
    if isinstance(node, ast.If):
        idle = all(does_nothing(each) or _fails(each) for each in node.body)
        return idle and all(map(does_nothing, node.orelse)) and is_pure(node.test)
    if isinstance(node, ast.Assert):
        return is_pure(node)
    if not isinstance(node, ast.Expr):
        return isinstance(node, ast.Pass)
    value = node.value
    if isinstance(value, ast.Call) and getattr(value.func, "id", None) == "print":
        return all(map(is_pure, [*value.args, *value.keywords]))
    return isinstance(value, ast.Constant)


def _fails(node: ast.stmt) -> bool:
    if isinstance(node, ast.Raise):
        return "Stop" not in last_name(getattr(node.exc, "func", node.exc))  # As StopIteration.
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and called_name(call) in ("kill", "_exit", "raise_signal")


def is_pure(node: ast.AST) -> bool:
    """Whether working this out is known to change nothing, unlike `print(train())`."""
    return not any(
        called_name(each) not in _PURE_CALLS
        if isinstance(each, ast.Call)
        else isinstance(each, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
        for each in ast.walk(node)
    )


def called_name(call: ast.Call) -> str:
    return last_name(call.func)


def last_name(node: ast.AST | None) -> str:
    """`c` for `a.b.c`, and for `a["c"]`."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def effective_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """`ast.walk`, less what `normal_form` leaves out."""
    waiting: list[object] = [node]
    while waiting:
        if isinstance(each := waiting.pop(), list):
            waiting += each
        elif isinstance(each, ast.AST) and not does_nothing(each):
            yield each
            waiting += (v for name, v in ast.iter_fields(each) if name not in _IGNORED_FIELDS)


def imported_files(tree: ast.AST, file: str) -> list[str]:
    """The user's files that the imports anywhere in this tree would run. None is imported."""
    found: list[Path] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, prefix = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for name in (f"{prefix}.{alias.name}".strip(".") for alias in node.names):
                roots = Path(file).parents[level - 1 : level] if level else _roots_of(name)
                found += (each for root in roots for each in files_of(root, name))
    return list(dict.fromkeys(map(str, found)))


def _roots_of(module: str) -> list[Path]:
    """The folders of the user's from which this module's top package is imported."""
    with suppress(ImportError, ValueError, AttributeError):
        if spec := importlib.util.find_spec(module.partition(".")[0]):
            places = spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
            return [Path(place).parent for place in places if is_users_file(place)]
    return []


def text_of(file: str) -> str:
    """The source as it is now, or nothing. A notebook keeps its cells in `linecache`."""
    if file == "<string>":
        given = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        return given[-1] if sys.argv[:1] == ["-c"] and given else ""
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def parsed(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them once already.
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


class Source:
    """One text of a file, compiled so that loaded code can be looked up in it."""

    def __init__(self, text: str, flags: int, is_cell: bool):
        self.tree = parsed(text) or ast.Module([], [])
        self._nodes: dict[tuple[str, int], Definition] = {}
        self._codes: dict[str, list[CodeType]] = {}
        for number, node in enumerate(ast.walk(self.tree), text.count("\n") + 2):
            if isinstance(node, ast.Lambda):  # Two on one line could not be told apart.
                node.lineno = node.end_lineno = number
                node.col_offset = node.end_col_offset = 0
                self._nodes["<lambda>", number] = node
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._nodes[node.name, [*node.decorator_list, node][0].lineno] = node
        # A notebook compiles its statements one by one, which gives other bytecode.
        pieces = [ast.Module([each], []) for each in self.tree.body] if is_cell else []
        for piece in [self.tree, *pieces]:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    compiled = compile(piece, "", "exec", flags, dont_inherit=True)
            except (SyntaxError, ValueError):
                continue
            for code in nested_codes(compiled):
                self._codes.setdefault(code.co_name, []).append(code)

    def twin(self, code: CodeType) -> CodeType | None:
        """The code in this text that does the same as loaded code."""
        if code in (named := self._codes.get(code.co_name, [])) and code.co_name != "<lambda>":
            return code
        wanted = bytecode_digest(code)
        nearest = sorted(named, key=lambda each: abs(each.co_firstlineno - code.co_firstlineno))
        return next((each for each in nearest if bytecode_digest(each) == wanted), None)

    def node(self, code: CodeType) -> Definition | None:
        twin = self.twin(code)
        return self._nodes.get((twin.co_name, twin.co_firstlineno)) if twin else None


_compiled = functools.lru_cache(64)(Source)


def code_of(function: FunctionType) -> CodeType:
    """Its code, with the name of its file, which cloudpickle takes out."""
    code = function.__code__
    if code.co_filename != "<dynamic-code>":
        return code
    module = getattr(sys.modules.get(function.__module__), "__dict__", {})
    files = (scope.get("__file__") for scope in (function.__globals__, module))
    found = (file for file in files if isinstance(file, str) and Path(file).is_file())
    return code.replace(co_filename=next(found, "<string>"))


def source_of(code: CodeType) -> Source:
    flags, file = code.co_flags & __future__.annotations.compiler_flag, code.co_filename
    return _compiled(text_of(file), flags, file != "<string>" and not Path(file).exists())


@functools.lru_cache(8192)
def node_of(code: CodeType) -> Definition | None:
    """None if the source is gone, or is no longer what was loaded."""
    return source_of(code).node(code)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


@functools.lru_cache(8192)
def bytecode_digest(code: CodeType) -> str:
    """It does not depend on the file's name, on line numbers or on a function's docstring."""
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction, following: dis.Instruction) -> object:
        if following.opname == "STORE_NAME" and following.argval in ("__doc__", "__firstlineno__"):
            return None
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return bisect.bisect_left(offsets, step.argval)
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(value, frozenset):
            return sorted(map(ascii, value))
        return bytecode_digest(value) if isinstance(value, CodeType) else value

    body = [
        (s.opname, argument(s, after))
        for s, after in zip(steps, steps[1:] + steps[-1:], strict=True)
    ]
    return digest_of(ascii((code.co_varnames, code.co_argcount, code.co_kwonlyargcount, body)))
