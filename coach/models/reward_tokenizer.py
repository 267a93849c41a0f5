"""The tokenizer of an exported reward model, under which transformers reads the score where coach does.

coach reads it at the token that ends the reply. transformers reads it at the last token that is not the pad token,
and most templates write on after the end of a reply.
"""

import json
import logging
import os
import re
from contextlib import suppress
from copy import deepcopy
from typing import Any

from jinja2 import TemplateError
from tokenizers import processors

from coach.data import Encoder
from coach.errors import CoachError

log = logging.getLogger(__name__)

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


def exported(tokenizer: Any) -> Any:
    """A copy whose ids end where the score is read, and whose pad token can end no reply."""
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


def restore(tokenizer: Any) -> None:
    """Undo `exported`, since coach ends a reply by itself."""
    if isinstance(template := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: _without_ending(template[name]) for name in template}
    elif template:
        tokenizer.chat_template = _without_ending(template)


def _with_ending(tokenizer: Any, encoder: Encoder, template: str) -> str:
    """`template`, made to write the last turn as training did. Trial conversations show how the two differ."""

    def rendered(source: str, messages: list[dict[str, Any]]) -> str:
        return tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False)

    def trained(messages: list[dict[str, Any]]) -> list[int]:
        group = encoder.group(messages[:1], [messages[1:]])
        return [*group.prefix, *group.continuations[-1].ids]

    def around_mark(messages: list[dict[str, Any]]) -> tuple[tuple[str, str], tuple[str, str]]:
        """How the template's text and that of training differ, before the mark and after it."""
        ours = tokenizer.backend_tokenizer.decode(trained(messages), skip_special_tokens=False)
        heads, _, tails = zip(rendered(template, messages).rpartition(_MARK), ours.rpartition(_MARK), strict=True)
        shared = len(os.path.commonprefix(heads))  # noqa: RUF071
        return (heads[0][shared:], heads[1][shared:]), (tails[0], tails[1])

    plain: list[dict[str, Any]] = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
    try:
        if _MARK not in rendered(template, plain):  # a template for images reads only lists of parts
            plain = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in plain]
        heads, tails = around_mark(plain)
    except (CoachError, TemplateError):  # no conversation was trained on through such a template
        return template
    calls = [tails]
    with suppress(CoachError, TemplateError, TypeError):  # not every template writes calls
        old, new = around_mark([plain[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}])[1]
        shared = len(os.path.commonprefix([old, new]))  # noqa: RUF071
        calls = [(old[shared:], new[shared:])]

    def wrapped(whole: str) -> str:
        pairs = {"CALL": _literal(calls), "THOUGHT": _literal([tails]), "REPLY": whole + _literal([tails])}
        # Jinja drops one newline at the end of a template, and here that is no longer the end.
        source = _OPENING + template.removesuffix("\n") + _CLOSING
        return source + re.sub("|".join(pairs), lambda found: pairs[found[0]], _ENDING)

    # Decoding may add or drop spaces, so the text before the reply is changed only if the ids need that.
    sides = (f"{_literal(head)} + reply + {_literal(tail)}" for head, tail in zip(heads, tails, strict=True))
    trials = [template] * (calls[0][0] == calls[0][1]) + [wrapped(""), wrapped(f"[[{', '.join(sides)}]] + ")]
    for trial in trials:
        if tokenizer(rendered(trial, plain), add_special_tokens=False)["input_ids"] == trained(plain):
            return trial
    log.warning("this chat template writes a reply otherwise than it is scored in coach, so scores elsewhere differ")
    return template


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _without_ending(template: str) -> str:
    return template.removeprefix(_OPENING).rpartition(_CLOSING)[0] if template.startswith(_OPENING) else template


def _add_eos(tokenizer: Any) -> None:
    """A plain text is scored at the EOS that coach puts after it."""
    if (eos := tokenizer.eos_token) is None or tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id:
        return
    plain, marked = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = tokenizer.convert_ids_to_tokens(marked[: len(marked) - len(plain)])
    special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in {*start, eos}]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", eos], pair=[*start, "$A", "$B", eos], special_tokens=sorted(special)
    )


def _pad_token(tokenizer: Any, encoder: Encoder) -> str:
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
