"""The statements that a name in a user's file depends on, there and in the user's other modules. Nothing is run.

The source is read, and not the values, since `KEY = os.environ["KEY"]`, `HERE = Path(__file__)` and a cache that
fills differ between processes while the code stays the same.
"""

import ast
import copy
import functools
import importlib.util
import re
import site
import symtable
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "remove"}
    | {"setdefault", "sort", "update"}
)
"""The methods that change a list, a dict or a set."""

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_READS_DOCSTRINGS = re.compile(rb"\.__doc__|getdoc|get_json_schema")  # and so may put them into a prompt
_COACH = Path(__file__).resolve().parents[1]

Statement = tuple[ast.AST, ...]
"""A statement outside functions and classes, after the heads of the `if`, `for`, `with` and `try` around it."""


def is_users_file(file: str | Path) -> bool:
    """Whether `file` is part neither of Python, nor of an installed library, nor of coach."""
    return not any(map(Path(file).resolve().is_relative_to, _library_folders()))


class Definitions:
    """Collects in `texts` what names depend on, without comments, docstrings, layout or the files' places."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        self._modules: dict[Path, dict[str, list[Statement]]] = {}
        self._seen: set[tuple[Path, tuple[str, ...]]] = set()

    def add(self, namespace: Mapping[str, Any], path: Sequence[str]) -> bool:
        """Add the dotted name `path` of the module with these globals. False if no source of it defines that."""
        if not namespace.get("__file__"):
            return False
        file = Path(namespace["__file__"]).resolve()
        if not self._statements(file, namespace.get("__source__")).keys() & {path[0], "*"}:
            return False
        self._follow([(file, tuple(path))])
        return True

    def add_import(self, namespace: Mapping[str, Any], module: str, level: int, names: Sequence[str]) -> None:
        """Add what an import inside a function takes from the user's modules. Without `names`, all of `module`."""
        beside = Path(namespace.get("__file__") or "notebook").resolve()
        for name in names or [""]:
            self._follow(_locate(beside, level, tuple(filter(None, [*module.split("."), name]))))

    def _follow(self, names: Iterable[tuple[Path, tuple[str, ...]]]) -> None:
        pending = list(names)
        while pending:
            if (item := pending.pop()) in self._seen:
                continue
            self._seen.add(item)
            file, path = item
            defined = self._statements(file)
            if not path:
                pending += [(file, (name,)) for name in defined]
                continue
            statements = defined.get(path[0], [])
            if statements:
                self.texts.add("\n".join(ast.unparse(node) for statement in statements for node in statement))
            for statement in statements or defined.get("*", []):
                in_heads = set().union(*(_bound_names(head, {}) for head in statement[:-1]))  # the `f` of this `with`
                for node in statement:
                    pending += [
                        (source, name) for source, name in _dependencies(file, node, path) if not in_heads & {*name[:1]}
                    ]

    def _statements(self, file: Path, source: bytes | None = None) -> dict[str, list[Statement]]:
        """For each name, the statements that bind it or change its content, in their order."""
        if file not in self._modules:
            try:
                tree = ast.parse(source := file.read_bytes() if source is None else source)
                body = (tree if _READS_DOCSTRINGS.search(source) else _without_docstrings(tree)).body
            except (OSError, SyntaxError, ValueError):  # compiled code, or a module that no call has imported yet
                body = []
            by_name = self._modules[file] = defaultdict(list)
            functions = {node.name: node for node in body if isinstance(node, _DEFINITIONS)}
            for statement in _flatten(body, ()):
                for name in _bound_names(statement[-1], functions):
                    by_name[name].append(statement)
            for name, assignment in (pair for function in functions.values() for pair in _global_assignments(function)):
                by_name[name].append((assignment,))
        return self._modules[file]


def _flatten(block: Iterable[ast.AST], heads: Statement) -> Iterator[Statement]:
    for node in block:
        blocks = [] if isinstance(node, _DEFINITIONS) else [name for name in _BLOCKS if getattr(node, name, None)]
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((*heads, _replace(node, names=[alias])) for alias in node.names)
        elif not blocks:
            if not isinstance(node, ast.Break | ast.Continue):
                yield *heads, node
        else:
            if isinstance(node, ast.Match):
                head: ast.AST = ast.Expr(node.subject)
            elif isinstance(node, ast.ExceptHandler | ast.match_case | ast.Try | ast.TryStar):
                head = ast.Pass()
            else:
                head = _replace(node, **{name: [] for name in blocks} | {"body": [ast.Pass()]})
            yield *heads, head
            for name in blocks:
                yield from _flatten(getattr(node, name), (*heads, head))


def _replace(node: ast.AST, **parts: Any) -> ast.AST:
    vars(changed := copy.copy(node)).update(parts)
    return changed


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def _bound_names(node: ast.AST, functions: Mapping[str, ast.AST]) -> set[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {node.names[0].asname or node.names[0].name.partition(".")[0]}
    if isinstance(node, _DEFINITIONS):  # a decorator may enter it into a registry
        decorators = {_root_name(decorator) for decorator in node.decorator_list}
        filled = (_mutated_names(functions[name]) for name in decorators if name in functions)
        return {node.name}.union(*filled)
    scope = symtable.symtable(ast.unparse(node), "", "exec")
    return {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_assigned()} | _mutated_names(node)


def _global_assignments(function: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    declared = {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}
    for node in ast.walk(function):
        if declared and isinstance(node, ast.Assign):
            yield from ((name, node) for name in sorted(declared & {_root_name(target) for target in node.targets}))


def _mutated_names(tree: ast.AST) -> set[str]:
    return {
        _root_name(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.Subscript)
        and (not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in MUTATORS)
    }


def _root_name(node: ast.AST) -> str:
    """The `a` of `a.b[c](d)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _dependencies(file: Path, node: ast.AST, wanted: tuple[str, ...]) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The dotted names that `node` reads, each with its file. `node` was reached for the name `wanted`."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield from _imported(file, node, node.names[0], wanted)
        return
    paths, outer = set(_dotted_names(node)), _globals_of(symtable.symtable(ast.unparse(node), "", "exec"))
    yield from ((file, path) for path in paths if path[0] in outer)
    for inner in (child for child in ast.walk(node) if isinstance(child, ast.Import | ast.ImportFrom)):
        for alias in inner.names:
            for path in (path for path in paths if path[0] == (alias.asname or alias.name.partition(".")[0])):
                yield from _imported(file, inner, alias, path)


def _dotted_names(node: ast.AST, rest: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(node, ast.Name):
        yield node.id, *rest
    elif isinstance(node, ast.Attribute):
        yield from _dotted_names(node.value, (node.attr, *rest))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _dotted_names(child)


def _globals_of(scope: symtable.SymbolTable) -> set[str]:
    """A class body may read a global and bind the same name, as in `limit = limit`."""
    read = (symbol for symbol in scope.get_symbols() if symbol.is_referenced())
    names = {symbol.get_name() for symbol in read if scope.get_type() != "function" or symbol.is_global()}
    return names.union(*map(_globals_of, scope.get_children()))


def _imported(
    file: Path, node: ast.Import | ast.ImportFrom, alias: ast.alias, used: tuple[str, ...]
) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Where the dotted name `used` lies, whose first part this import binds."""
    if isinstance(node, ast.Import):
        return _locate(file, 0, (*alias.name.split("."), *used[1:]) if alias.asname else used)
    module = node.module.split(".") if node.module else []
    return _locate(file, node.level, (*module, *(used if alias.name == "*" else (alias.name, *used[1:]))))


def _locate(file: Path, level: int, path: tuple[str, ...]) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The user's modules along `path`, each with the rest of it. `level` counts the dots of a relative import."""
    if level:
        place, rest = file.parents[level - 1], path
    elif (top := _top_module(path[0], file.parent)) is not None:
        place, rest = top, path[1:]
    else:
        return
    while True:
        for source in (place / "__init__.py", place.with_name(f"{place.name}.py")):
            if source.is_file():
                yield source.resolve(), rest
                break
        if not rest or not place.is_dir():
            return
        place, rest = place / rest[0], rest[1:]


def _top_module(name: str, beside: Path) -> Path | None:
    """The user's package of that name, or module without its suffix, whether it was imported yet or not."""
    if name not in sys.stdlib_module_names and (beside / f"{name}.py").is_file():
        return beside / name
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return None
    place = Path(next(iter(spec.submodule_search_locations or ()), None) or Path(str(spec.origin)).with_suffix(""))
    return place if is_users_file(place) else None


@functools.cache
def _library_folders() -> list[Path]:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    installed += [*site.getsitepackages(), site.getusersitepackages()]
    installed += [folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")]
    return [_COACH, *(Path(folder).resolve() for folder in installed)]
