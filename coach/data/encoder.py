"""The tokens of training, for texts and conversations that come from elsewhere than a file."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from coach.config.data import DataConfig
from coach.data.examples import ExampleEncoder
from coach.data.groups import Group
from coach.data.messages import to_content, to_tools
from coach.data.records import Content, Example, Message
from coach.data.syntax import Syntax
from coach.errors import CoachError

_CONTEXT = 64
"""So many tokens at the end of a prompt hold its generation prompt."""


class Encoder:
    """Tokenises as training does. Plain strings are taken as they are; messages go through the chat template."""

    def __init__(self, tokenizer: Any, config: DataConfig | None = None) -> None:
        self._config = config or DataConfig()
        self._encoder = ExampleEncoder(tokenizer, self._config)

    def prompt(self, content: Content, *, tools: Sequence[dict[str, Any]] = ()) -> tuple[int, ...]:
        """The ids after which a model writes its response."""
        return self._encoder.encode_prompt(Example(to_content(content, "the prompt"), tools=to_tools(tools)), set())

    def group(self, prompt: Content, completions: Sequence[Content], *, tools: Sequence[dict[str, Any]] = ()) -> Group:
        """The prompt with each completion, as training on such a row sees them, uncut."""
        if isinstance(completions, str) or not completions:
            raise CoachError("completions must be a list of at least one text or conversation")
        example = Example(to_content(prompt, "the prompt"), completions, tools=to_tools(tools))
        return self._encoder.encode_group(example, set())

    def message(
        self, prompt: Sequence[int], response: Sequence[int], *, tools: Sequence[dict[str, Any]] = ()
    ) -> Message:
        """The assistant's message for the ids that it wrote after `prompt`, read in the chat template's syntax."""
        tokens, ends = self._encoder.tokens, bool(response) and response[-1] in self.stop_ids
        text, context = (tokens.decode(ids) for ids in (response[:-1] if ends else response, prompt[-_CONTEXT:]))
        return self._encoder.parser.parse(text, context, to_tools(tools))

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The EOS, and the tokens with which the template ends a reply and a tool call."""
        tokenizer = self._encoder.tokenizer
        syntax = Syntax(self._encoder.template, tokenizer.eos_token or tokenizer.sep_token or "")
        return frozenset(map(self._encoder.tokens.backend.token_to_id, filter(None, syntax.stops)))

    def export_tokenizer(self, *, chat: bool = True) -> Any:
        """A copy of the tokenizer whose template, with no arguments, gives the text that was trained on.

        `chat=False` says that no conversation was trained on, so that a base model is not given a template unasked.
        """
        tokenizer = copy.deepcopy(self._encoder.tokenizer)
        if chat or self._config.chat_template:
            tokenizer.chat_template = self._encoder.template.exported()
        return tokenizer
