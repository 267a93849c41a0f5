"""A settings dataclass as flags and as a YAML or JSON file."""

import argparse
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from functools import reduce
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from docstring_parser import parse_from_object

from coach.cli.terminal import show
from coach.config.base import ARGUMENTS, PRIVATE, C, Config, suggestion
from coach.config.parsing import (
    MAX_DEPTH,
    Unquoted,
    default_of,
    dump_document,
    parse_document,
    read_document,
    typed_settings,
)
from coach.errors import CoachError

_TEXTS = ("system_prompt", "chat_template", "reward_label")
"""Optional settings whose flags take any text literally, even `null`."""

Fields = Mapping[str, Field[Any]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CoachError(f"{message}: see `{self.prog} --help`")


class _AppendInOrder(argparse.Action):
    """Keeps the flags in their order, as they were typed."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        namespace.flags.append((self.dest, values))


def parse_settings(settings: type[C], argv: Sequence[str], *, prog: str, description: str) -> C:
    """Build `settings` from `argv`. Flags override `--config`, wherever they stand."""
    known = {field.name: field for field in fields(settings)}
    parser = _parser(settings, prog, description)
    names = [flag[1] for word in argv if (flag := re.fullmatch(r"--([\w.-]*\w)(=.*)?", word, re.DOTALL))]
    entries = {name for name in names if "." in name and _origin(known, name.partition(".")[0]) is dict}
    allowed = [*known, *entries, "config", "print_config", "help"]
    _check_names(names, allowed, "unknown flag {}", prog, "--")
    for name in entries:
        parser.add_argument(f"--{name}", dest=name, action=_AppendInOrder, help=argparse.SUPPRESS)
    parsed, stray = parser.parse_known_args(argv, argparse.Namespace(flags=[]))
    if stray:  # it is not shown, since it may be the second half of an argument that holds a key
        before = [word.partition("=")[0] for word in argv[: argv.index(stray[0])] if word.startswith("--")]
        parser.error(f"a word after {[prog, *before][-1]} belongs to no flag. Put a value with spaces in quotes")
    raw: dict[str, Any] = {}
    for spec in parsed.config:
        raw |= (content := _config(spec))
        _check_names(content, known, f"unknown setting {{}} in {os.path.expanduser(spec)}", prog)  # noqa: PTH111
    raw = _with_flags(raw, parsed.flags, known)
    values = typed_settings(settings, raw)
    if parsed.print_config:
        _print(values)
    if missing := [_shown_as(known[name]) for name in sorted(values, reverse=True) if values[name] is MISSING]:
        raise CoachError(f"{prog} needs {' and '.join(missing)}: see `{prog} --help`")
    return settings(**values)


def find_setting(name: str, argv: Sequence[str]) -> str | None:
    """The text of one setting, from its flag or else from `--config`, before it is known which others there are."""
    parser = _Parser(prog="coach train", add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{name}")
    parser.add_argument("--config", action="append", default=[])
    parsed = vars(parser.parse_known_args(argv)[0])
    values = [*(_config(spec).get(name) for spec in parsed["config"]), parsed[name]]
    return next((str(value) for value in reversed(values) if value), None)


def _parser(settings: type[Config], prog: str, description: str) -> _Parser:
    unlisted = {field.name: field for field in fields(settings)}
    needed = [field for field in fields(settings) if default_of(field) is MISSING]
    shown = (
        _shown_as(field) + ("..." if "positional" in field.metadata else f" {field.name.upper()}") for field in needed
    )
    usage = " ".join([prog, *shown, "[--config FILE] [--SETTING VALUE ...]"])
    parser = _Parser(prog=prog, usage=usage, description=description, allow_abbrev=False)
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # argparse takes -1e-5 for a flag
    config_help = "A YAML or JSON file of settings, or with FILE:NAME,NAME some of them. Flags override it."
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help=config_help)
    parser.add_argument("--print_config", action="store_true", help="Print the settings as YAML, and stop.")
    sections: dict[str, list[tuple[str, str]]] = {}
    for part in (part for part in settings.__mro__ if issubclass(part, Config)):
        generated = {name: field.metadata["help"] for name, field in unlisted.items() if "help" in field.metadata}
        docstring = None if generated else parse_from_object(part)
        documented = {param.arg_name: param.description for param in docstring.params} if docstring else generated
        title = (docstring.short_description or "").rstrip(".") if docstring else "Models and learning rates"
        declared = vars(part).get("__annotations__", ())
        inherited = {name for base in part.__bases__ for name in getattr(base, "__dataclass_fields__", ())}
        for name in [name for name in unlisted if name in documented or (name in declared and name not in inherited)]:
            sections.setdefault(title, []).append((name, documented.get(name) or ""))
            del unlisted[name]
    for title, flags in sections.items():
        section = parser.add_argument_group(title)
        for name, description in flags:
            default = default_of(field := settings.__dataclass_fields__[name])
            note = "" if default in (MISSING, None, "", [], {}) else f" (default: {json.dumps(default, default=str)})"
            flag, help_text = name if "positional" in field.metadata else f"--{name}", description + note
            section.add_argument(flag, action=_AppendInOrder, help=help_text.replace("%", "%%"), **_options(field))
    return parser


def _options(field: Field[Any]) -> dict[str, Any]:
    if "positional" in field.metadata:
        return {"nargs": "*", "metavar": _shown_as(field)}
    kinds = (field.type, *get_args(field.type))
    choices = [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if bool in kinds:
        return {"nargs": "?", "const": "true", "metavar": f"{{{','.join([*choices, 'true', 'false'])}}}"}
    metavar = f"{{{','.join(choices)}}}" if choices else field.name.upper()
    return {"nargs": "+" if get_origin(field.type) is list else None, "metavar": metavar}


def _shown_as(field: Field[Any]) -> str:
    return field.metadata.get("positional", f"--{field.name}")


def _origin(known: Fields, name: str) -> Any:
    return get_origin(known[name].type) if name in known else None


def _check_names(names: Iterable[str], known: Collection[str], what: str, prog: str, dashes: str = "") -> None:
    """Refuse a name that is not `known`. `what` describes it, with {} in its place."""
    for name in names:
        if name not in known:
            advice = suggestion(name[:80], known, dashes) or f": `{prog} --help` lists the settings"
            raise CoachError(what.replace("{}", dashes + name[:80], 1) + advice)


def _config(spec: str) -> dict[str, Any]:
    """The settings in `FILE`, or those named in `FILE:NAME,NAME`, which may be another command's config."""
    spec = os.path.expanduser(spec)  # noqa: PTH111 (pathlib raises for an unknown user)
    if spec.lstrip().startswith("{") and not os.path.exists(spec):  # noqa: PTH110 (and for a name that is too long)
        raise CoachError("--config takes the name of a file: save the settings in one, or give them as flags")
    selection = None if os.path.exists(spec) else re.fullmatch(r"(.+):(\w+(?:,\w+)*)", spec)  # noqa: PTH110
    path = Path(selection[1] if selection else spec)
    if not isinstance(content := read_document(path), dict):
        raise CoachError(f"the config {path} must map the names of settings to their values")
    if selection:
        if missing := [name for name in selection[2].split(",") if name not in content]:
            raise CoachError(f"the config {path} has no {missing[0]}")
        content = {name: content[name] for name in selection[2].split(",")}
    content.pop("versions", None)  # so that a run's config.yaml is a config
    return content


def _with_flags(config: dict[str, Any], flags: list[tuple[str, Any]], known: Fields) -> dict[str, Any]:
    """A list or a mapping replaces the config's, and adds up if it is given again. `--name.key` sets one entry."""
    values, replaced = dict(config), set()
    for flag, words in flags:
        name, *keys = flag.split(".")
        previous = values.get(name) if name in replaced else None
        if keys:
            values[name] = _with_entry(values.get(name), keys, _entry(flag, words, known[name].type))
        elif _origin(known, name) is list:
            if any(re.fullmatch(r'\[".*"\]', word) for word in words):  # a JSON list would otherwise become one value
                raise CoachError(f"--{name} takes its values one after the other, as in --{name} A B, and not as JSON")
            values |= {name: [*(previous or ()), *words]} if words else {}
        elif _origin(known, name) is dict:
            value = parse_document(words, f"--{name}")
            values[name] = previous | value if isinstance(previous, dict) and isinstance(value, dict) else value
        else:
            optional = type(None) in get_args(known[name].type) and name not in _TEXTS
            values[name] = None if optional and words in ("null", "~") else words
        replaced |= set() if keys else {name}
    return values


def _entry(flag: str, word: str, kind: Any) -> Any:
    """The value of `--name.key`. It is YAML if it starts with a bracket or a quote, or must be a mapping."""
    if flag.count(".") > MAX_DEPTH:
        raise CoachError(f"--{flag[:80]}... is nested more than {MAX_DEPTH} deep: flatten it")
    kind = reduce(lambda outer, _: (get_args(outer) or (Any, Any))[1], flag.split(".")[1:], kind)
    if get_origin(kind) is dict or (kind is Any and word.startswith(("{", "[", "'", '"'))):
        return parse_document(word, f"--{flag}")
    return Unquoted(word) if word and kind is Any else word


def _with_entry(mapping: Any, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return value
    mapping = mapping if isinstance(mapping, dict) else {}
    return mapping | {keys[0]: _with_entry(mapping.get(keys[0]), keys[1:], value)}


def _print(values: Mapping[str, Any]) -> NoReturn:
    def hidden(value: Any, levels: int) -> Any:
        if levels and isinstance(value, dict):
            return {name: hidden(entry, levels - 1) for name, entry in value.items()}
        return value if value is None or re.fullmatch(r"\$\{\w+\}", str(value)) else PRIVATE

    shown = {name: None if value is MISSING else value for name, value in values.items()}
    shown |= {name: hidden(shown[name], levels) for name, levels in ARGUMENTS.items() if name in shown}
    show([dump_document(shown).removesuffix("\n")])
    sys.exit(0)
