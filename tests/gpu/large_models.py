"""Random Llamas of 1B and 7B, and the rows that coach and its peers train them on. Without a GPU all is tiny."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from tests.gpu.machine import GIB, device_of

_NAMES = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size"
_SHAPES = {"1b": (2048, 16, 32, 8, 8192), "7b": (4096, 32, 32, 8, 14336), "tiny": (64, 2, 2, 1, 128)}
_VOCABULARIES = {"1b": 128256, "7b": 32000, "tiny": 512}
_FILES = 8

SAMPLES = 8


class Batch(NamedTuple):
    """A step's rows are equally long, so that a peer pads nothing."""

    rows: int
    tokens: int
    """Of a row, or of a prompt and again of each response."""
    steps: int
    """The first is not counted."""


def batch_of(context, name):
    batch = {"sft": Batch(32, 1024, 5), "lora": Batch(16, 1024, 4), "grpo": Batch(16, 128, 3)}[name]
    return batch if context.gpu else Batch(4, 8, 2)


def config_of(context, size):
    """The shapes of Llama 3.2 1B and of Mistral 7B."""
    own = size if context.gpu else "tiny"
    tokens = {"vocab_size": _VOCABULARIES[own], "bos_token_id": None, "eos_token_id": 0}
    shape = dict(zip(_NAMES, _SHAPES[own], strict=True))
    return LlamaConfig(**shape, **tokens, tie_word_embeddings=size == "1b", max_position_embeddings=8192)


def random_model(context, size, dtype):
    """Drawing billions of weights takes a CPU minutes."""
    torch.manual_seed(0)
    with torch.device(device_of(context)):
        return AutoModelForCausalLM.from_config(config_of(context, size), dtype=dtype).eval()


def multiplied_weights(config):
    """Those that every token is multiplied with: the layers and the output layer, but not the embeddings."""
    heads = config.num_attention_heads + config.num_key_value_heads
    layer = config.hidden_size * (2 * heads * config.head_dim + 3 * config.intermediate_size)
    return config.num_hidden_layers * layer + config.hidden_size * config.vocab_size


def random_ids(config, rows, tokens, seed=0):
    return np.random.default_rng(seed).integers(2, config.vocab_size, (rows, tokens)).tolist()


def rows_of(context, name, size, steps):
    batch = batch_of(context, name)
    ids = random_ids(config_of(context, size), steps * batch.rows, batch.tokens)
    return [{"prompt": " ".join(f"w{id}" for id in row)} if name == "grpo" else {"input_ids": row} for row in ids]


def write(context, size):
    """The model in bf16 and a tokenizer with a word for each id. `save_pretrained` would write one file at a time."""
    folder, model = context.shared / size, random_model(context, size, torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    weights = dict(model.named_parameters())
    files = {name: f"model-{number % _FILES}.safetensors" for number, name in enumerate(weights)}

    def write_file(file):
        own = {name: weight.detach().cpu() for name, weight in weights.items() if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})

    with ThreadPoolExecutor(_FILES) as threads:
        list(threads.map(write_file, set(files.values())))
    total = sum(weight.nbytes for weight in weights.values())
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    words = {"<eos>": 0, "<unknown>": 1} | {f"w{id}": id for id in range(2, model.config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    context.report(gib=total / GIB)
