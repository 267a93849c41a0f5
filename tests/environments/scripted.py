"""Small environments, a tokenizer that gives texts back as sampled, and a model that writes what a test wants."""

from contextlib import contextmanager
from copy import copy
from functools import cache
from unittest import mock

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from coach.environments import EpisodeConfig, EpisodeRunner, Start, Step
from coach.keys import derive_key
from coach.models import Actor
from coach.sampling.rows import Drawn
from coach.sampling.step import DecodingStep
from tests.tiny import tiny_model

LETTERS = ["<eos>", *"asu:0123456789"]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}{{ 'a:' if add_generation_prompt }}"


class Count:
    """Ends after `task % 3 + 1` turns, and pays a hundredth for each character of an action."""

    system = "0123456789" * 4

    def tasks(self, split):
        return range(6) if split == "train" else range(6, 10)

    def reset(self, task):
        self.task, self.left = task, task % 3 + 1
        return [{"role": "system", "content": self.system}, *user(str(task))]

    def step(self, message):
        self.left -= 1
        return Step(user(f"{self.left}{len(message['content'])}"), len(message["content"]) / 100, not self.left)

    def close(self):
        pass

    def expert(self, task):
        return ["12"] * (task % 3 + 1)


class CopiedCount(Count):
    def copy(self):
        return copy(self)


def user(text):
    return [{"role": "user", "content": text}]


def said(*texts):
    return tuple({"role": "assistant", "content": text} for text in texts)


@cache
def letter_tokenizer():
    """A token a character, and no unknown token."""
    tokenizer = Tokenizer(models.WordLevel({letter: number for number, letter in enumerate(LETTERS)}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template=TEMPLATE)


@cache
def actor_for(family="llama", vocabulary=None, positions=256):
    """Shared between tests."""
    sizes = {"vocab_size": vocabulary or len(LETTERS), "max_position_embeddings": positions}
    return Actor(tiny_model(family, initializer_range=0.2, **sizes))


def starts(tasks=range(6), samples=1):
    return [Start(task, derive_key(task, number)) for task in tasks for number in range(samples)]


def play(env=Count, wanted=None, actor=None, tokenizer=None, **settings):
    config = EpisodeConfig(**{"max_new_tokens": 6} | settings)
    with EpisodeRunner(actor or actor_for(), env, tokenizer=tokenizer or letter_tokenizer(), config=config) as runner:
        return runner.run(wanted or starts())


@contextmanager
def writing(tokenizer, *turns):
    """Every episode draws `turns`, stop tokens included, in place of the model's tokens. Gives the contexts."""
    script, contexts = [token for turn in turns for token in tokenizer.encode(turn, add_special_tokens=False)], []

    def decode(step, rows, *_):
        contexts.extend(list(row.ids) for row in rows if not row.response)
        return [Drawn([script[row.position]], [0.0]) for row in rows]

    with mock.patch.object(DecodingStep, "decode", decode):
        yield contexts


def play_script(env, tokenizer, *turns, task=2, **settings):
    """The episode in which the model writes `turns`, and the context of each."""
    actor = actor_for("llama", len(tokenizer), 4096)
    with writing(tokenizer, *turns) as contexts:
        (episode,) = play(env, [Start(task, 0)], actor, tokenizer, **{"max_new_tokens": 300} | settings)
    return episode, contexts


@contextmanager
def forwarded(actor):
    """The number of tokens in each forward pass."""
    counts = []
    with actor.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: counts.append(ids[0].numel())):
        yield counts
