"""An export's tokenizer. It keeps the base's files, which older releases of transformers and other tools read."""

import json
import logging
import os
import re
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import processors
from transformers import PreTrainedTokenizerBase

from coach.data import Encoder
from coach.errors import CoachError
from coach.models import origin

log = logging.getLogger(__name__)

CONFIG_FILE = "tokenizer_config.json"
_SPECIAL_FILE = "special_tokens_map.json"
_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt")
STATE_FILES = (CONFIG_FILE, _SPECIAL_FILE, "tokenizer.json", "added_tokens.json")
"""They also hold what a program may change, such as added tokens."""

_LOCAL = re.compile(r"_?name_or_path|.*_file|is_local|local_files_only|cache_dir")
_SETTINGS = ("pad_token", "padding_side")
"""What an export of a reward model changes."""


_OPENING = "{#- A conversation ends at the token where this reward model gives its score. -#}{% set rendered %}\n"
_CLOSING = "{%+ endset %}"
_ENDING = (
    "{%- set last = messages[-1] %}"
    "{%- set reply = last['content'] if last['content'] is string else '' %}"
    "{%- set ends = namespace(text=rendered) %}"
    "{%- if last['role'] == 'assistant' and not add_generation_prompt %}"
    "{%- for old, new in (CALL if last['tool_calls'] else THOUGHT if '</think>' in reply else REPLY) %}"
    "{%- if ends.text is sameas rendered and rendered.endswith(old) %}"
    "{%- set ends.text = rendered[:rendered | length - old | length] + new %}"
    "{%- endif %}{%- endfor %}{%- endif %}"
    "{{- ends.text }}"
)
"""Replaces the end of the rendered text, by the first of the pairs for that kind of last turn which fits."""

_MARK = "Zq7reply"
_CALL = {"type": "function", "id": "call00001", "function": {"name": "add", "arguments": {"x": _MARK}}}


@dataclass(frozen=True)
class _Loaded:
    """A tokenizer's files, and what it was when it had just been read from them."""

    files: dict[str, bytes]
    state: str
    settings: dict[str, Any]

    def __deepcopy__(self, memo: Any) -> "_Loaded":
        return self


def remember(tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    """Let a tokenizer that was just loaded from `name` keep its files."""
    files = origin.read_files(name, (*STATE_FILES, *_vocabularies(tokenizer)))
    tokenizer.coach_loaded = _Loaded(files, _state(tokenizer), _settings(tokenizer))


def write(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save `tokenizer`. If only its template and its padding have changed, the files that it came from are kept."""
    tokenizer.save_pretrained(folder)
    if not hasattr(tokenizer, "backend_tokenizer"):
        return
    loaded = getattr(tokenizer, "coach_loaded", None)
    unchanged = loaded is not None and loaded.state == _state(tokenizer) and CONFIG_FILE in loaded.files
    if loaded is not None:
        files = loaded.files
    else:  # the user loaded it
        files = origin.read_files(tokenizer.name_or_path, _vocabularies(tokenizer)) if tokenizer.name_or_path else {}
    for name, content in files.items():
        if unchanged or name not in STATE_FILES:
            (folder / name).write_bytes(content)
    config = origin.read_json(folder / CONFIG_FILE)
    if loaded is not None and unchanged:
        changes = {name: value for name, value in _settings(tokenizer).items() if value != loaded.settings[name]}
        config |= changes
        # transformers may have chosen the class by the model's name or config, which do not go with these files.
        if (kind := type(tokenizer).__name__).removesuffix("Fast") != _class_in(config):
            config |= {"tokenizer_class": kind} | tokenizer.special_tokens_map
        if "pad_token" in changes and _SPECIAL_FILE in files:
            origin.write_json(
                folder / _SPECIAL_FILE, json.loads(files[_SPECIAL_FILE]) | {"pad_token": changes["pad_token"]}
            )
    if config.pop("chat_template", None) and (template := tokenizer.chat_template):  # older tools look only here
        named = isinstance(template, dict)
        config["chat_template"] = [{"name": key, "template": template[key]} for key in template] if named else template
    origin.write_json(folder / CONFIG_FILE, _portable(config, tokenizer, saved_anew=not unchanged))


def _portable(config: dict[str, Any], tokenizer: PreTrainedTokenizerBase, saved_anew: bool) -> dict[str, Any]:
    """Without local paths, and under the names that transformers 4 and 5 both know."""
    config = {name: value for name, value in config.items() if not _LOCAL.fullmatch(name)}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", list(tokenizer.model_input_names))
    elif saved_anew or "backend" in config:  # release 4 would add those that its class adds by default
        ids = tokenizer("a")["input_ids"]
        config["add_bos_token"] = len(ids) > 1 and ids[0] == tokenizer.bos_token_id
        config["add_eos_token"] = len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    return config


def _class_in(config: dict[str, Any]) -> str:
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    return "TokenizersBackend" if name == "PreTrainedTokenizer" else name


def _vocabularies(tokenizer: PreTrainedTokenizerBase) -> tuple[str, ...]:
    extra = (name for name in getattr(tokenizer, "vocab_files_names", {}).values() if name not in STATE_FILES)
    return (*_VOCABULARIES, *extra)


def _settings(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return {name: getattr(tokenizer, name) for name in _SETTINGS}


def _state(tokenizer: PreTrainedTokenizerBase) -> str:
    """All that a program is likely to change, but for the template and `_SETTINGS`."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    steps = [getattr(backend, step, None) for step in ("normalizer", "pre_tokenizer", "post_processor", "decoder")]
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if name not in _SETTINGS}
    attributes = [getattr(tokenizer, name) for name in ("model_max_length", "truncation_side", "added_tokens_decoder")]
    return repr([len(tokenizer), special, attributes, [step and step.__getstate__() for step in steps]])


def for_reward_export(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A copy under which transformers reads a reward model's score where coach does, at the token that ends the reply.

    transformers reads it at the last token that is not the pad token, and most templates write on after a reply. So the
    copy's ids end with the reply, and its pad token can end no reply.
    """
    result = deepcopy(tokenizer)
    encoder = Encoder(tokenizer)
    if isinstance(template := tokenizer.chat_template, dict):
        result.chat_template = {name: _with_ending(tokenizer, encoder, template[name]) for name in template}
    elif template:
        result.chat_template = _with_ending(tokenizer, encoder, template)
    else:
        _add_eos(result)
    if result.pad_token_id is None or result.pad_token_id in encoder.stop_ids:
        result.pad_token = _pad_token(result, encoder)
    result.padding_side = "right"  # on the left it would move the positions of some families
    return result


def undo_reward_export(tokenizer: PreTrainedTokenizerBase) -> None:
    """Undo `for_reward_export`, since coach ends a reply by itself."""
    if isinstance(template := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: _without_ending(template[name]) for name in template}
    elif template:
        tokenizer.chat_template = _without_ending(template)


def _with_ending(tokenizer: PreTrainedTokenizerBase, encoder: Encoder, template: str) -> str:
    """`template`, made to write the last turn as training did. Trial conversations show how the two differ."""

    def rendered(source: str, messages: list[dict[str, Any]]) -> str:
        return tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False)

    def trained(messages: list[dict[str, Any]]) -> list[int]:
        group = encoder.group(messages[:1], [messages[1:]])
        return [*group.prefix, *group.continuations[-1].ids]

    def around_mark(messages: list[dict[str, Any]]) -> tuple[tuple[str, str], tuple[str, str]]:
        """How the template's text and that of training differ, before the mark and after it."""
        trained_text = tokenizer.backend_tokenizer.decode(trained(messages), skip_special_tokens=False)
        heads, _, tails = zip(
            rendered(template, messages).rpartition(_MARK), trained_text.rpartition(_MARK), strict=True
        )
        shared = len(os.path.commonprefix(heads))  # noqa: RUF071
        return (heads[0][shared:], heads[1][shared:]), (tails[0], tails[1])

    dialogue: list[dict[str, Any]] = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
    try:
        if _MARK not in rendered(template, dialogue):  # a template for images reads only lists of parts
            dialogue = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in dialogue]
        heads, tails = around_mark(dialogue)
    except (CoachError, TemplateError):  # no conversation was trained on through such a template
        return template
    calls = [tails]
    with suppress(CoachError, TemplateError, TypeError):  # not every template writes calls
        old, new = around_mark([dialogue[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}])[1]
        shared = len(os.path.commonprefix([old, new]))  # noqa: RUF071
        calls = [(old[shared:], new[shared:])]

    def wrapped(first_pairs: str) -> str:
        pairs = {"CALL": _literal(calls), "THOUGHT": _literal([tails]), "REPLY": first_pairs + _literal([tails])}
        # Jinja drops one newline at the end of a template, and here that is no longer the end.
        source = _OPENING + template.removesuffix("\n") + _CLOSING
        return source + re.sub("|".join(pairs), lambda match: pairs[match[0]], _ENDING)

    # Decoding may add or drop spaces, so the text before the reply is changed only if the ids need that.
    sides = (f"{_literal(head)} + reply + {_literal(tail)}" for head, tail in zip(heads, tails, strict=True))
    trials = [template] * (calls[0][0] == calls[0][1]) + [wrapped(""), wrapped(f"[[{', '.join(sides)}]] + ")]
    for trial in trials:
        if tokenizer(rendered(trial, dialogue), add_special_tokens=False)["input_ids"] == trained(dialogue):
            return trial
    log.warning("this chat template writes a reply otherwise than it is scored in coach, so scores elsewhere differ")
    return template


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _without_ending(template: str) -> str:
    return template.removeprefix(_OPENING).rpartition(_CLOSING)[0] if template.startswith(_OPENING) else template


def _add_eos(tokenizer: PreTrainedTokenizerBase) -> None:
    """A plain text is scored at the EOS that coach puts after it."""
    if (eos := tokenizer.eos_token) is None or tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id:
        return
    bare, marked = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = tokenizer.convert_ids_to_tokens(marked[: len(marked) - len(bare)])
    special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in {*start, eos}]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", eos], pair=[*start, "$A", "$B", eos], special_tokens=sorted(special)
    )


def _pad_token(tokenizer: PreTrainedTokenizerBase, encoder: Encoder) -> str:
    """One of the vocabulary, since the model has no embedding for a new one."""
    template = str(tokenizer.chat_template)
    added = tokenizer.added_tokens_decoder
    special = [token.content for number, token in added.items() if token.special and number not in encoder.stop_ids]
    if special:
        return min(special, key=lambda token: ("pad" not in token.lower(), token in template))
    # Byte-level vocabularies spell a space or a control character as a letter that no text has in that place.
    vocabulary = tokenizer.get_vocab()
    ordinary = (token for token in vocabulary if vocabulary[token] not in added)
    return max(ordinary, key=lambda token: (not token.isascii(), len(token), vocabulary[token]))
