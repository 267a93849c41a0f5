"""Offloading, split frozen models, loading and exporting, on two ranks."""

import logging
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from coach.models import Actor, RewardModel
from coach.strategies import model_files
from coach.strategies.torch_engines import OffloadedEngine
from tests import toy
from tests.models.reference import some_groups, wake_adapters
from tests.tiny import tiny_model


def mixed_model(seed=0):
    """bf16, but for a vector that bf16 cannot hold. Its config says bf16."""
    model = tiny_model("llama", seed, tie_word_embeddings=True).bfloat16()
    model.model.norm.weight.data = torch.rand(32) + 0.5
    return model


@contextmanager
def notes():
    with mock.patch.object(logging.getLogger("coach.strategies.world"), "warning") as warning:
        yield (said := [])
    said += [call.args[-1] for call in warning.call_args_list]


def on_host(name, engine):
    """Whether the engine keeps its state apart from what it computes with."""
    if isinstance(engine, OffloadedEngine):
        seen, weight = [], engine.module.model.get_input_embeddings().weight
        engine.module.model.get_input_embeddings().register_forward_hook(lambda *_: seen.append(weight.data_ptr()))
        engine.forward(some_groups())
        return seen[0] != weight.data_ptr()
    if hasattr(engine, "gemini"):
        chunks = engine.gemini.chunk_manager.get_chunks([*engine.gemini.fp16_params, *engine.gemini.fp32_params])
        return all(chunk.device_type == "cpu" for chunk in chunks)
    if name == "fsdp":
        return all(p.offload_to_cpu for p in engine.module._get_fsdp_state()._fsdp_param_group.fsdp_params)
    if hasattr(engine, "zero"):
        return engine.zero._cpu_offload
    return bool(engine.trained) and all(shard.master.data_ptr() != shard.key.data_ptr() for shard in engine.shards())


def offloaded(name, offload):
    """Two steps of PPO, with several micro-batches each."""
    with notes() as said:
        strategy = toy.strategy_named(name, offload=offload)
    options = {"max_steps": 2, "micro_batch_tokens": 40, "max_new_tokens": 3, "mini_batch_size": 4}
    reward = RewardModel(tiny_model("gpt2", seed=2))
    trainer, fit = toy.toy_run("ppo", strategy, reward=reward, callbacks=[recorder := toy.Recorder()], **options)
    fit()
    places = {role: on_host(name, model.engine) for role, model in trainer.models.items()}
    return recorder.steps, toy.weights_of(trainer), places, said


def share_held(model):
    if chunks := getattr(model.engine, "_chunks", ()):
        return sum(chunk.payload.numel() for chunk in chunks) / sum(chunk.chunk_size for chunk in chunks)
    held = sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters())
    return held / sum(shape.numel() for shape in model.engine.shapes.values())


def frozen(name):
    """A split model and a whole one, on inputs that differ between the ranks, before and after new weights."""
    strategy = toy.strategy_named(name, "bf16")
    split, whole = (strategy.prepare(Actor(tiny_model("llama")), whole=whole) for whole in (False, True))
    groups, found = some_groups(strategy.rank)[strategy.rank :], []
    for _ in range(2):
        with split.engine.gathered() as one, whole.engine.gathered() as other:
            found.append((one.state_dict(), other.state_dict()))
            found[-1] = tuple(map(deepcopy, found[-1]))
        found.append(tuple({"out": model(groups)} | model.state_dict() for model in (split, whole)))
        for model in (split, whole):
            model.load_state_dict(Actor(tiny_model("llama", seed=1)).state_dict())
    return found, share_held(split), share_held(whole), any(p.requires_grad for p in split.parameters())


def from_files(folder, name):
    """The same step on a model from the context and on one from outside it, each with a copy as its reference."""
    strategy, found = toy.strategy_named(name, "bf16"), []
    strategy.world.once(lambda: mixed_model().save_pretrained(folder))
    with strategy.model_init_context():
        lazy = Actor.from_pretrained(folder)
    for actor in (lazy, Actor.from_pretrained(folder)):
        if strategy.rank:
            actor.model.model.layers[0].mlp.up_proj.weight.data += 1e-3
        copy = deepcopy(actor)
        (model, optim), reference = strategy.prepare(toy.with_adam(actor), copy)
        start = model.state_dict()
        strategy.backward(model(some_groups()).mean(), model, optim)
        strategy.optimizer_step(optim)
        found.append((model.engine.fingerprint, start, model.state_dict(), reference.state_dict()))
    return found


def exported(folder, name):
    """A LoRA model in parts of one layer, and in one piece."""
    strategy = toy.strategy_named(name, "bf16")
    with notes() as said:
        actor = wake_adapters(Actor(tiny_model("llama", tie_word_embeddings=True), lora_rank=2))
        model, _ = strategy.prepare(toy.with_adam(actor))
    strategy.save_model(model, folder / "whole")
    with mock.patch.object(model_files, "FILE_BYTES", 1):
        strategy.save_model(model, folder / "parts")
    states = [AutoModelForCausalLM.from_pretrained(folder / own).state_dict() for own in ("whole", "parts")]
    return states, sorted(file.name for file in (folder / "parts").iterdir()), said


def cases(folder, *strategies):
    for name in strategies:
        for offload in (False, True):
            yield ("offloaded", name, offload), partial(offloaded, name, offload)
        yield ("from_files", name), partial(from_files, folder / f"files-{name}", name)
        if name in ("fsdp", "colossalai_gemini"):
            yield ("frozen", name), partial(frozen, name)
            yield ("exported", name), partial(exported, folder / f"export-{name}", name)
