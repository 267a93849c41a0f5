"""What one step is, and its rows. Both sides get the same, in the same order."""

import json
import random
import sys
from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Self

SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
LR, KL_COEF, PPO_EPOCHS = 1e-6, 0.03, 2


@dataclass(frozen=True)
class Workload:
    """Lengths are in tokens. Those of responses are given for offline trainers, and an upper limit for the others.

    The `sampler` trains nothing, and each of its responses has a limit of its own from that range.
    """

    trainer: str
    model: str
    rows: int
    prompt: tuple[int, int]
    response: tuple[int, int]
    samples: int = 1
    lora_rank: int = 0
    turns: int = 1
    observation: tuple[int, int] = (0, 0)

    @property
    def online(self) -> bool:
        """Whether the model writes the responses."""
        return self.trainer in ("grpo", "ppo", "sampler")


WORKLOADS = {
    "sft": Workload("sft", SMOL, 8, (32, 256), (16, 96)),
    "dpo": Workload("dpo", SMOL, 4, (160, 320), (16, 64)),
    "grpo": Workload("grpo", SMOL, 2, (128, 192), (1, 64), samples=8),
    "ppo": Workload("ppo", DISTILGPT2, 16, (32, 64), (1, 48)),
    "grpo_long": Workload("grpo", SMOL, 1, (16, 32), (1, 192), samples=8),
    "sft_lora": Workload("sft", SMOL, 8, (32, 256), (16, 96), lora_rank=8),
    "episodes": Workload("grpo", SMOL, 2, (48, 96), (1, 24), samples=8, turns=4, observation=(48, 96)),
    "sampler": Workload("sampler", SMOL, 8, (128, 128), (16, 256), samples=8),
}


@dataclass(frozen=True)
class Run:
    """What a side's process is told."""

    name: str
    model: str
    steps: int
    precision: str
    rates: list[float]
    folder: str
    """A temporary one, for a library that wants somewhere to write."""
    compile: str | None = None
    """auto, true or false. By default, the library's default."""
    sampler: str = ""
    """Which peer draws the responses of the sampler workload."""

    @classmethod
    def from_command_line(cls) -> Self:
        """As `Side` passes it."""
        return cls(**json.loads(sys.argv[1]))

    @property
    def workload(self) -> Workload:
        """With this run's model."""
        return replace(WORKLOADS[self.name], model=self.model)


@dataclass(frozen=True)
class Round:
    """A prompt and a limit for each response of one round of sampling."""

    prompts: list[list[int]]
    limits: list[int]

    def requests(self) -> list[tuple[int, list[int], int]]:
        """The number, the prompt and the limit of each."""
        return list(zip(range(len(self.limits)), self.prompts, self.limits, strict=True))

    def check(self, responses: Sequence[Sized]) -> None:
        """Times compare only if every side draws the same number of tokens."""
        if (lengths := [len(response) for response in responses]) != self.limits:
            raise ValueError(f"the responses have {lengths} tokens, and not {self.limits}")


def rows_of(workload: Workload, tokenizer: Any, steps: int) -> list[dict[str, str]]:
    """Texts of random words, each of which is one token."""
    texts = tokenizer.batch_decode([[token] for token in range(min(len(tokenizer), 5000))])
    words, chance = [text for text in texts if text[:1] == " " and text[1:].isalpha()], random.Random(0)

    def text(lengths: tuple[int, int]) -> str:
        return "".join(chance.choices(words, k=chance.randint(*lengths)))

    sides = {"sft": ["completion"], "dpo": ["chosen", "rejected"]}.get(workload.trainer, [])
    lengths = {"prompt": workload.prompt} | dict.fromkeys(sides, workload.response)
    lengths |= {f"observation_{turn}": workload.observation for turn in range(1, workload.turns)}
    return [{column: text(span) for column, span in lengths.items()} for _ in range(steps * workload.rows)]


def rounds_of(workload: Workload, tokenizer: Any, steps: int) -> list[Round]:
    """Each step's prompts as ids, each repeated for its samples, with limits from the range of the responses."""
    texts = [row["prompt"] for row in rows_of(workload, tokenizer, steps) for _ in range(workload.samples)]
    prompts, chance = tokenizer(texts)["input_ids"], random.Random(0)
    limits, size = [chance.randint(*workload.response) for _ in prompts], workload.rows * workload.samples
    return [Round(prompts[at : at + size], limits[at : at + size]) for at in range(0, len(prompts), size)]


def even_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that costs nothing, and differs within every group."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
