"""How responses are drawn, episodes played and rewards called."""

import re
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any, Literal

from coach.config.base import Config, names_of
from coach.config.data import DataConfig
from coach.errors import CoachError

_DEFAULT_NEW_TOKENS = 1024
_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII)

MAX_SAMPLES = 2**16
"""The most responses to one prompt."""

TRUNCATION = ("top_k", "top_p", "min_p")
"""The settings that keep unlikely tokens from being drawn. Their defaults keep all."""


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

    min_p: float = 0.0
    """Draw among the tokens that are at least this share as likely as the likeliest. It applies before those two."""

    repetition_penalty: float = 1.0
    """Above 1, lowers the logits of the tokens in the prompt and in the response so far."""

    stop_token_ids: list[int] = field(default_factory=list)
    """Tokens that end a response, beside the model's and the tokenizer's own."""

    stop_strings: list[str] = field(default_factory=list)
    """Texts that end a response. The token that completes one is kept."""

    cache_tokens: int | None = None
    """The most tokens in a rank's key-value cache. Rows queue for it. By default, what fits in memory and a batch can
    use. It changes memory, speed and rounding only."""

    sampler: Literal["coach", "vllm"] = "coach"
    """What draws the tokens. vLLM runs inside the ranks, unless there is a sampler_url."""

    sampler_url: list[str] = field(default_factory=list)
    """Sample on these running vLLM servers, such as http://127.0.0.1:8000. Their key is read from VLLM_API_KEY."""

    sampler_dir: str | None = None
    """With sampler_url or sampler_ranks: a folder that all hosts see, through which weights pass. By default the run
    folder."""

    sampler_timeout: float = 1800
    """Seconds that a vLLM server may take for one reply."""

    sampler_tensor_parallel: int = 1
    """vLLM inside the ranks splits the actor over so many of them."""

    sampler_args: dict[str, Any] = field(default_factory=dict)
    """Further keywords for vLLM's `LLM` inside the ranks, such as '{enforce_eager: true}'."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sampler()
        self.check_at_least(1, "max_new_tokens", "num_samples", "cache_tokens")
        self.check_within(1, MAX_SAMPLES, "num_samples")
        self.check_at_least(0, "temperature", "top_k")
        self.check_within(0, 1, "top_p", "min_p")
        self.check_positive("top_p", "repetition_penalty")
        if "" in self.stop_strings:
            raise CoachError("an empty stop string would end every response at once")

    def _check_sampler(self) -> None:
        self.check_at_least(1, "sampler_tensor_parallel")
        self.check_positive("sampler_timeout")
        if isinstance(self.sampler_url, str):
            object.__setattr__(self, "sampler_url", [self.sampler_url])
        for url in self.sampler_url:
            if not _URL.fullmatch(url):
                raise CoachError("a sampler_url is like http://127.0.0.1:8000. A key goes into VLLM_API_KEY, not there")
        if self.sampler_url:
            object.__setattr__(self, "sampler", "vllm")
        else:
            self.refuse("without sampler_url", "sampler_timeout")
        if not self.sampler_url and not vars(self).get("sampler_ranks"):
            self.refuse("without sampler_url or sampler_ranks", "sampler_dir")
        if self.sampler_url or self.sampler != "vllm":
            self.refuse("unless vLLM runs inside the ranks", "sampler_tensor_parallel", "sampler_args")

    @property
    def greedy(self) -> bool:
        """Whether the likeliest token is always taken."""
        return not self.do_sample or self.temperature == 0

    @property
    def truncation_options(self) -> dict[str, Any]:
        """Those of `TRUNCATION` that are in effect, by the names that transformers and vLLM have for them too."""
        values = {name: getattr(self, name) for name in TRUNCATION}
        return {name: value for name, value in values.items() if value and value != getattr(SamplingConfig, name)}

    @property
    def draws_alike(self) -> bool:
        """Whether all responses to a prompt are the same."""
        return self.greedy or self.top_k == 1 or self.min_p == 1

    def room_after(self, context: int, limit: int | None) -> int:
        """The most tokens in a response to `context` tokens, from a model with `limit` positions. May be below 1."""
        requested = self.max_new_tokens or self.max_length or _DEFAULT_NEW_TOKENS
        return min([requested, *(length - context for length in (self.max_length, limit) if length)])


@dataclass(frozen=True, kw_only=True)
class WaitConfig(Config):
    """Waiting for rewards and environments."""

    stall_timeout: float | None = None
    """End the run if a reward or an environment completes nothing for so many seconds. By default an hour, or twice
    its reward_timeout or env_timeout if that is longer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("stall_timeout")

    def stall_seconds(self, call_timeout: float | None) -> float:
        """What `stall_timeout` means for code whose single calls may take `call_timeout` seconds."""
        return self.stall_timeout or max(3600, 2 * (call_timeout or 0))


@dataclass(frozen=True, kw_only=True)
class ScoringConfig(WaitConfig):
    """Calling rewards."""

    reward_timeout: float | None = None
    """Seconds that a function or a rule may take for one prompt's samples. By default, no limit."""

    reward_retries: int = 2
    """How often a function is called again, after a pause, on a prompt that it failed on. 0 turns that off."""

    on_reward_error: Literal["stop", "skip"] = "stop"
    """What a reward does that still raises or passes its time limit: stop the run, or leave the sample out, counted."""

    normalize_reward: bool = False
    """Give a reward model's score s as (s - mean) / (std + 1e-8), with the statistics that `coach rm` stored."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("reward_timeout")
        self.check_within(0, 100, "reward_retries")

    def check_normalizing(self, reward_models: Sized) -> None:
        """Refuse `normalize_reward` if there are no `reward_models` for it to apply to."""
        if self.normalize_reward and not reward_models:
            raise CoachError("normalize_reward has no effect, since no reward is a reward model: leave it out")


@dataclass(frozen=True, kw_only=True)
class RewardConfig(ScoringConfig):
    """The reward."""

    reward: list[str] = field(default_factory=list)
    """One or more rewards: a reward model or classifier (hub name or folder), file.py:function, or the rule kk, gsm8k,
    math or reasoning_gym."""

    reward_weights: list[float] = field(default_factory=list)
    """A weight for each reward. By default, all 1."""

    reward_label: str | None = None
    """The label whose probability is a classifier's score, by name or number. By default the one that is plainly
    good, such as positive or safe."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward:  # otherwise the data may pick the rules
            check_weights(self.reward, self.reward_weights)


def check_weights(rewards: Sized, weights: Sized) -> None:
    """Refuse `weights` unless there is one for each reward, or none at all."""
    if weights and len(weights) != len(rewards):
        raise CoachError(f"there are {len(rewards)} rewards but {len(weights)} reward_weights")


@dataclass(frozen=True, kw_only=True)
class EnvironmentConfig(Config):
    """The environment."""

    env: str | None = None
    """What the agent acts in: sql, shop, textworld, tools, openenv, or file.py:Class."""

    env_args: dict[str, Any] = field(default_factory=dict)
    """The keywords that the environment is built with."""


@dataclass(frozen=True, kw_only=True)
class EpisodeConfig(SamplingConfig, WaitConfig):
    """Episodes. max_new_tokens limits a turn, and max_length the whole conversation."""

    max_turns: int | None = None
    """The most turns that the agent gets. By default the environment's own limit, or 10."""

    invalid_penalty: float = 0.0
    """Taken from an episode's reward for each sampled action that does not parse."""

    limit_penalty: float = 0.0
    """Taken from the reward of an episode that runs out of turns or of context."""

    error_penalty: float | None = None
    """Count an episode in which the environment fails as an outcome, and take this from its reward. By default such an
    episode is left out."""

    parallel_episodes: int = 256
    """The most episodes that a rank has open, each with its own environment. It changes memory and speed only."""

    env_threads: int = 16
    """The most environments that a rank resets or steps at once."""

    env_timeout: float = 600.0
    """The seconds that an environment gets for a reset, a step or to close. Past them, its episode ends as an error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(1, "max_turns", "parallel_episodes", "env_threads")
        self.check_at_least(0, "invalid_penalty", "limit_penalty", "error_penalty")
        self.check_within(1, 2**20, "max_turns", "parallel_episodes")
        self.check_within(1, 2**14, "env_threads")
        self.check_positive("env_timeout")

    def refuse_episode_settings(self, when: str) -> None:
        """For a job without an environment. Stored configs have an error_penalty of 0 there."""
        allowed = [*names_of(WaitConfig), *["error_penalty"] * (not self.error_penalty)]
        self.refuse(when, *(name for name in names_of(EpisodeConfig, beyond=SamplingConfig) if name not in allowed))
