"""How responses are drawn."""

from dataclasses import dataclass, field

from coach.config.data import DataConfig
from coach.errors import CoachError

_DEFAULT_NEW_TOKENS = 1024

MAX_SAMPLES = 2**16
"""The most responses to one prompt."""


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(DataConfig):
    """Sampling. A model's own generation_config gives its stop tokens and nothing else."""

    max_new_tokens: int | None = None
    """The most tokens in a response. By default as many as max_length leaves, and 1024 without that."""

    num_samples: int = 1
    """Responses to each prompt."""

    do_sample: bool = True
    """Draw tokens at random. With false, or a temperature of 0, the likeliest token is taken."""

    temperature: float = 1.0
    """Divides the logits, for sampling and for the log-probabilities that are learned from."""

    top_k: int | None = None
    """Draw among this many likeliest tokens. 0, like the default, means all."""

    top_p: float = 1.0
    """Draw among the fewest likeliest tokens whose probabilities add up to this."""

    repetition_penalty: float = 1.0
    """Above 1, lowers the logits of the tokens in the prompt and in the response so far."""

    stop_token_ids: list[int] = field(default_factory=list)
    """Tokens that end a response, beside the model's and the tokenizer's own."""

    stop_strings: list[str] = field(default_factory=list)
    """Texts that end a response. The token that completes one is kept."""

    cache_tokens: int = 32768
    """The most tokens in a rank's key-value cache. Rows queue for it. It changes memory and speed only."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "max_new_tokens", "num_samples", "cache_tokens")
        self._within(1, MAX_SAMPLES, "num_samples")
        self._at_least(0, "temperature", "top_k")
        self._within(0, 1, "top_p")
        self._positive("top_p", "repetition_penalty")
        if "" in self.stop_strings:
            raise CoachError("an empty stop string would end every response at once")

    @property
    def greedy(self) -> bool:
        """Whether the likeliest token is always taken."""
        return not self.do_sample or self.temperature == 0

    def room_after(self, context: int, limit: int | None) -> int:
        """The most tokens in a response to `context` tokens, from a model with `limit` positions. May be below 1."""
        wish = self.max_new_tokens or self.max_length or _DEFAULT_NEW_TOKENS
        return min([wish, *(length - context for length in (self.max_length, limit) if length)])
