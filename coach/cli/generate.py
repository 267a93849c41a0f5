"""`coach generate`."""

import json
import sys

from coach.cli.inference import Inference
from coach.cli.settings import GenerateCommand
from coach.data import load_prompts, sources
from coach.errors import CoachError
from coach.rollouts.responders import responses


def run(settings: GenerateCommand) -> None:
    """Print the responses on standard output."""
    if settings.chat and not settings.prompt:
        _converse(Inference(settings))
    else:
        _respond(Inference(settings))


def _respond(inference: Inference[GenerateCommand]) -> None:
    settings, tokenizer = inference.settings, inference.tokenizer
    content = [{"role": "user", "content": settings.prompt}] if settings.chat else settings.prompt
    prompts = inference.read(load_prompts, sources(*settings.data) if settings.data else [content])
    if settings.data or prompts.report.cut:
        inference.note(f"data: {prompts.report}")
    if tokenizer.chat_template and not settings.data and not settings.chat:
        inference.note("The prompt is continued as plain text. With --chat it goes through the chat template.")
    cut = 0
    for samples in responses(inference.load_actor(), prompts, tokenizer, settings, inference.strategy):
        for sample in samples:
            text = str(sample.text)
            if settings.data or settings.num_samples > 1:
                row = {"prompt": sample.prompt.content, "response": text, "finished": sample.finished}
                inference.show(json.dumps(sample.prompt.columns | row))
            else:
                inference.show(text.strip() if settings.chat else text)
            cut += not sample.finished
    if cut and not settings.max_new_tokens:
        inference.note(f"{cut:,} of the responses were cut off by the default limit, or by the model's.")


def _converse(inference: Inference[GenerateCommand]) -> None:
    settings, strategy = inference.settings, inference.strategy
    if strategy.world_size > 1:
        raise CoachError("a chat reads from one terminal: start it without torchrun")
    actor, history = inference.load_actor(), list[dict[str, str]]()
    inference.note("Type a message. /clear starts a new conversation, and Ctrl-D ends the chat.")
    for draw, line in enumerate(iter(_read_line, "")):
        if line.strip() == "/clear":
            history = []
        elif line.strip():
            turns = [*history, {"role": "user", "content": line.rstrip("\r\n")}]
            try:
                prompts = inference.read(load_prompts, [turns])
            except CoachError as error:
                if not history:
                    raise
                inference.note(f"{error}. The conversation is as it was, and /clear empties it.")
                continue
            [[sample]] = responses(actor, prompts, inference.tokenizer, settings, strategy, first_draw=draw)
            history = [*turns, {"role": "assistant", "content": str(sample.text).strip()}]
            inference.show(history[-1]["content"])


def _read_line() -> str:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()
