"""Text to ids, with a way to keep a control token that someone typed as text."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import Tokenizer, models

from coach.errors import CoachError

# Two Unicode noncharacters. Put inside a control token, they keep it from being matched. A normaliser then removes
# them, so that the text around them is split as if the token had never been added to the vocabulary.
_BREAK = "\ufdd0\ufdef"

_CACHED_PIECES, _LONGEST_CACHED = 512, 2**14


def is_tokenizer(tokenizer: Any) -> bool:
    """Whether this is a transformers tokenizer that coach can work with, rather than just a callable."""
    return hasattr(tokenizer, "backend_tokenizer")


class Tokens:
    """A private copy of a tokenizer's backend, free of the padding and truncation that earlier calls left set."""

    def __init__(self, tokenizer: Any) -> None:
        if not is_tokenizer(tokenizer):
            raise CoachError(
                "texts and conversations need a transformers tokenizer that is backed by the tokenizers library, as "
                f"AutoTokenizer gives for a model with a tokenizer.json, not {type(tokenizer).__name__}"
            )
        backend = tokenizer.backend_tokenizer
        self.backend = type(backend).from_str(backend.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.added: dict[str, int] = {}
        self.special: set[str] = set()
        for index, token in self.backend.get_added_tokens_decoder().items():
            self.added[token.content] = index
            if token.special:
                self.special.add(token.content)
        # Its own vocabulary may have no word that could be tried.
        marked = Tokenizer(models.WordLevel({"a": 0}, "a")).encode("a")
        marked = self.backend.post_process(marked)
        self.bos = tuple(marked.ids[: marked.special_tokens_mask.index(0)])
        """What the tokenizer puts before a text. GPT-2's has a BOS token, but puts nothing there."""

    def encode(self, text: str) -> Any:
        """The encoding of the text alone: its `ids` and their `offsets`."""
        try:
            return (self._escaping if _BREAK in text else self.backend).encode(text, add_special_tokens=False)
        except TypeError:
            raise CoachError("the text has half of a surrogate pair, such as a lone \\ud83d: remove it") from None
        except Exception as error:  # tokenizers raises no narrower kind, as for a word without an unknown token
            shown = text if len(text) <= 60 else f"{text[:28]}...{text[-29:]}"
            raise CoachError(f"the tokenizer cannot encode {shown!r}: {error}") from None

    def start(self, ids: list[int]) -> list[int]:
        """The ids as the start of a sequence: behind one BOS, if the tokenizer uses one."""
        return ids if tuple(ids[: len(self.bos)]) == self.bos else [*self.bos, *ids]

    def after(self, token: str, text: str) -> list[int]:
        """The ids of the text where it follows a control token. At the start of a text, some tokenizers add a space."""
        return self.encode(token + text).ids[1:]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of ids from within a sequence. At its start, some tokenizers would drop a space."""
        token, index = next(iter(self.added.items()), ("", None))
        behind = list(ids) if index is None else [index, *ids]
        return self.backend.decode(behind, skip_special_tokens=False).removeprefix(token)

    @cached_property
    def _escaping(self) -> Any:
        state = json.loads(self.backend.to_str())
        remove = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": [remove, *filter(None, [state["normalizer"]])]}
        for token in state["added_tokens"]:
            token["normalized"] = False
        return type(self.backend).from_str(json.dumps(state))


class PieceEncoder:
    """Tokenises a rendered conversation from one control token to the next, and remembers the latest pieces.

    No token reaches across a control token. So a system prompt that all rows have, or a history that each turn
    repeats, is tokenised once.
    """

    def __init__(self, tokens: Tokens, control: Iterable[str]) -> None:
        self._tokens = tokens
        added = tokens.backend.get_added_tokens_decoder().values()
        # These flags, and a longer token around it, make a token depend on the text before it.
        plain = {one.content for one in added if not (one.lstrip or one.single_word or one.normalized)}
        joined = "\0".join(tokens.added)
        marks = [re.escape(token) for token in sorted(plain.intersection(control)) if joined.count(token) == 1]
        self._marks = re.compile("|".join(marks) or "(?!)")
        self._cached = lru_cache(_CACHED_PIECES)(self._ids)

    def __call__(self, text: str) -> list[int]:
        """The ids of the text alone."""
        ids: list[int] = []
        start = 0
        for end in (*(mark.start() for mark in self._marks.finditer(text, 1)), len(text)):
            ids += (self._cached if end - start <= _LONGEST_CACHED else self._ids)(text[start:end])
            start = end
        return ids

    def _ids(self, piece: str) -> list[int]:
        return self._tokens.encode(piece).ids


class Escaper:
    """Marks control tokens so that `Tokens.encode` spells them out."""

    def __init__(self, tokens: Iterable[str]) -> None:
        by_first: dict[str, list[str]] = {}
        for token in sorted(tokens):
            by_first.setdefault(token[0], []).append(re.escape(token[1:]))
        # Only a token's first character is consumed, so that tokens which overlap are all found.
        self._pattern = re.compile(
            "|".join(f"{re.escape(first)}(?={'|'.join(rests)})" for first, rests in by_first.items()) or "(?!)"
        )

    def __call__(self, value: Any) -> Any:
        """A copy of a text, or of lists and dicts of texts."""
        if isinstance(value, str):
            return self._pattern.sub(_broken, value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def _broken(match: re.Match[str]) -> str:
    return match[0] + _BREAK
