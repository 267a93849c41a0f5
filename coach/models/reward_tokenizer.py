"""The tokenizer of an exported reward model, under which transformers reads the score where coach does.

coach reads it at the token that ends the reply. transformers reads it at the last token that is not the pad token,
and most templates write on after the end of a reply.
"""

import json
import logging
import os
import re
from copy import deepcopy
from typing import Any

from tokenizers import processors

from coach.data import Encoder
from coach.errors import CoachError

log = logging.getLogger(__name__)

_OPENING = "{#- A conversation ends at the token where this reward model gives its score. -#}{% set rendered %}\n"
_CLOSING = "{%+ endset %}"
_ENDING = (
    "{%- set last = messages[-1] %}"
    "{%- set ends = namespace(text=rendered) %}"
    "{%- if last['role'] == 'assistant' and not add_generation_prompt %}"
    "{%- set reply = last['content'] if last['content'] is string else '' %}"
    "{%- for old, new in [(HEAD + reply + TAIL, NEW_HEAD + reply + NEW_TAIL), (TAIL, NEW_TAIL)] %}"
    "{%- if ends.text is sameas rendered and rendered.endswith(old) %}"
    "{%- set ends.text = rendered[:rendered | length - old | length] + new %}"
    "{%- endif %}{%- endfor %}{%- endif %}"
    "{{- ends.text }}"
)
_REPLY = "Zq7reply"
_PROMPT = [{"role": "user", "content": "Hello"}]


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
    """`template`, made to write the last reply as training did. A trial conversation shows how the two differ."""
    reply = [{"role": "assistant", "content": _REPLY}]

    def rendered(source: str) -> str:
        return tokenizer.apply_chat_template(_PROMPT + reply, chat_template=source, tokenize=False)

    try:
        group = encoder.group(_PROMPT, [reply])
    except CoachError:  # no conversation was trained on through such a template
        return template
    ids = [*group.prefix, *group.continuations[-1].ids]
    trained, text = tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False), rendered(template)
    (head, _, tail), (new_head, _, new_tail) = text.rpartition(_REPLY), trained.rpartition(_REPLY)
    shared = len(os.path.commonprefix([head, new_head]))  # noqa: RUF071
    # Decoding may add or drop spaces, so the text before the reply is changed only if the ids need that.
    trials = [("", "", tail, tail), ("", "", tail, new_tail), (head[shared:], new_head[shared:], tail, new_tail)]
    for number, parts in enumerate(trials):
        literals = dict(zip(("HEAD", "NEW_HEAD", "TAIL", "NEW_TAIL"), parts, strict=True))
        ending = re.sub("|".join(literals), lambda found: json.dumps(literals[found[0]], ensure_ascii=False), _ENDING)  # noqa: B023
        # Jinja drops one newline at the end of a template, and here that is no longer the end.
        trial = _OPENING + template.removesuffix("\n") + _CLOSING + ending if number else template
        if tokenizer(rendered(trial), add_special_tokens=False)["input_ids"] == ids:
            return trial
    log.warning("this chat template writes a reply otherwise than it is scored in coach, so scores elsewhere differ")
    return template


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
