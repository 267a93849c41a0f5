"""What further axes of the mesh will need, on two ranks: shards that are blocks, and a data axis that is a part."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from coach.models import Actor
from coach.runs.checkpoint import Manifest
from coach.strategies import DDPStrategy
from coach.strategies.checkpoint_writer import CheckpointWriter
from coach.strategies.checkpointing import load_checkpoint
from coach.strategies.engine import Engine, Shard
from coach.strategies.prepared import my_micro_batches, score
from coach.strategies.world import World
from tests import toy
from tests.models.reference import some_groups
from tests.tiny import tiny_model


class ColumnEngine(Engine):
    """Rank 0 has the masters of each matrix's first five columns, and rank 1 the rest. Both have the vectors."""

    def _wrap(self, weights):
        self._shards, rank = [], self.world.rank
        for name, parameter in self.module.named_parameters():
            block = (slice(None), slice(5, None) if rank else slice(5)) if parameter.ndim == 2 else ()
            master = weights[name][block].flatten().clone()
            self._shards.append(Shard(name, 0, master, parameter, block, duplicate=bool(rank and not block)))

    def shards(self):
        return self._shards

    def gradients(self):
        return {shard.name: shard.of(shard.key.grad) for shard in self._shards}

    def publish(self):
        for name, whole in self.whole_masters():
            self.module.get_parameter(name).data = whole


def in_columns(seed=0):
    strategy = DDPStrategy(precision="fp32")
    strategy._engine_class = ColumnEngine
    return strategy, *strategy.prepare(toy.with_adam(Actor(tiny_model("llama", seed))))


def alone(seed=0):
    strategy = toy.strategy_named("naive")
    strategy.world = World.alone()
    return strategy, *strategy.prepare(toy.with_adam(Actor(tiny_model("llama", seed))))


def step(strategy, model, optimizer):
    """Every rank computes the whole batch, as along a tensor axis."""
    strategy.backward(-model(some_groups()).mean(), model, optimizer)
    return strategy.optimizer_step(optimizer, max_grad_norm=0.5)


def state(model, optimizer):
    moments = optimizer.state_dict()
    named = {f"{name}:{kind}": moments[kind][name] for kind in ("exp_avg", "exp_avg_sq") for name in moments[kind]}
    return model.state_dict() | named


def save(path, strategy, optimizer):
    writer = CheckpointWriter({"actor": optimizer}, None)
    writer.start(path, strategy.world, {"actor": {}}, {})
    writer.wait()


def load(path, strategy, optimizer):
    load_checkpoint(path, Manifest.read(path), strategy.world, {"actor": optimizer})


def from_columns(folder):
    strategy, model, optimizer = in_columns()
    norms = [step(strategy, model, optimizer) for _ in range(2)]
    save(folder / "checkpoint", strategy, optimizer)
    strategy.save_model(model, folder / "export")
    return norms, state(model, optimizer)


def into_columns(folder):
    """What one process wrote, as a checkpoint and as state dicts, and the step after it."""
    single, single_model, single_optimizer = alone()
    step(single, single_model, single_optimizer)
    save(path := folder / f"alone-{World.join(120).rank}", single, single_optimizer)
    saved, loaded = state(single_model, single_optimizer), []
    saved = {name: tensor.clone() for name, tensor in saved.items()}

    strategy, model, optimizer = in_columns(seed=1)
    model.load_state_dict(single_model.state_dict())
    optimizer.load_state_dict(single_optimizer.state_dict())
    loaded.append(state(model, optimizer))

    strategy, model, optimizer = in_columns(seed=2)
    load(path, strategy, optimizer)
    loaded.append(state(model, optimizer))
    return saved, loaded, (step(strategy, model, optimizer), step(single, single_model, single_optimizer))


def with_a_data_axis_of_one(world):
    return replace(world, mesh=init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "other")))


def axes():
    whole, actor, results = World.join(120), Actor(tiny_model("gpt2")), []
    for world in (whole, with_a_data_axis_of_one(whole)):
        data, value = world.data, whole.rank + 1
        rows = sorted(row for micro in my_micro_batches(actor, some_groups(), world, 12) for row in micro.rows)
        collectives = data.all_gather(value), data.all_reduce(torch.tensor(value)).item(), world.all_gather(value)
        results.append(((data.rank, data.size, *collectives), rows, torch.cat(score(actor, some_groups(), world, 12))))
    rescuer = replace(whole, size=1).data if whole.rank == 0 else None  # rank 1 joins in none of these calls
    return results, rescuer and (rescuer.size, rescuer.all_gather(7), rescuer.all_reduce(torch.tensor(7)).item())


def not_averaged(name):
    """The gradient of a linear layer on inputs that are the rank's number plus 1."""
    strategy = toy.strategy_named(name)
    strategy.world = with_a_data_axis_of_one(strategy.world)
    model, optimizer = strategy.prepare(toy.with_adam(nn.Linear(64, 1, bias=False)))
    strategy.backward(model(torch.full((1, 64), strategy.rank + 1.0)).sum(), model, optimizer)
    gradient = model.engine.gradients()["weight"].tolist()
    strategy.optimizer_step(optimizer)
    return gradient


def cases(folder):
    yield ("from_columns",), partial(from_columns, folder)
    yield ("into_columns",), partial(into_columns, folder)
    yield ("axes",), axes
    for name in toy.STRATEGIES:
        yield ("not_averaged", name), partial(not_averaged, name)
