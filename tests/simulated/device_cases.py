"""The simulated device's own rules, planted mistakes, and single parts of coach on it."""

from copy import deepcopy
from functools import partial
from unittest import mock

import torch

from coach.algorithms import cross_entropy
from coach.config.rollouts import SamplingConfig
from coach.models import Actor
from coach.sampling import ActorSampler, Request
from coach.sampling.rows import BURST
from coach.trainers.gradients import run_objectives
from tests import toy
from tests.models.reference import distance, gradients, plain_log_probs, some_groups
from tests.sampling.test_sampler import STOPS, requests, sample
from tests.simulated import training_cases
from tests.simulated.rules import counting
from tests.tiny import tiny_model

MIXED = "RuntimeError: Expected all tensors to be on the same device"
RULES = {
    "gpu + torch.tensor(1.0)": ("cuda", 0),
    "gpu[1:].double().cpu()": ("cpu", 1),
    "gpu.cpu()[gpu.long()]": MIXED,
    "gpu + host": MIXED,
    "torch.tensor(1.0).add_(gpu.sum())": MIXED,
    "torch.stack([gpu.sum(), host.sum()])": MIXED,
    "torch.zeros(3) * gpu.view(3)": MIXED,
    "torch.autograd.grad(gpu.requires_grad_().split(1)[0].sum(), gpu)[0] + host": MIXED,
    "torch._foreach_add_([gpu], [host])": MIXED,
    "torch._foreach_mul([host, gpu], 2)[1]": ("cuda", 0),
    "gpu.numpy()": "TypeError: numpy cannot take a tensor on cuda:0",
    "host.to('cuda:1')": "RuntimeError: the rank of cuda:0 uses cuda:1",
    "deepcopy(gpu)": ("cuda", 0),
    "built_on('cuda', torch.nn.Linear, 3, 3).weight": ("cuda", 0),
    "built_on('meta', torch.ones, 3)": ("meta", 0),
    "host.to(gpu)": ("cuda", 1),
    "host.pin_memory().to('cuda', non_blocking=True)": ("cuda", 0),
    "torch.nn.Linear(3, 3).cuda()(gpu)": ("cuda", 2),
    "gpu.new_tensor([1.0])": ("cuda", 1),
    "host.copy_(gpu)": ("cpu", 1),
    "host.copy_(gpu, non_blocking=True)": ("cpu", 0),
    "torch.tensor([gpu.sum().item(), bool(gpu.any()), *gpu.tolist()])": ("cpu", 3),
    "gpu[gpu > 0].nonzero().unique()": ("cuda", 3),
    "replayed(gpu, lambda: gpu.mul_(gpu.sum().item()))": "RuntimeError: operation not permitted",
    "gpu[[0, 1]]": ("cuda", 1),
    "gpu[gpu.long()].repeat_interleave(gpu.long(), output_size=3)": ("cuda", 0),
    "torch.cuda.synchronize() or torch.cuda.Event().synchronize() or host": ("cpu", 2),
}
"""What CUDA does with each: its error, or where the result is and how often the host waits."""

PLANTED = {"coach.models.packing": "sft", "coach.trainers.gradients": "dpo", "coach.sampling.paged": "grpo"}
"""A module whose tensors are left on the host, and an algorithm that needs them."""

VARLEN = {"gpt2": 2, "llama": 2, "mistral": 2, "gpt_oss": 2, "gemma2": 0}
"""By family, the layers that take the kernel."""
SAMPLED = ["llama", "bloom"]


def built_on(default, build, *args):
    with torch.device(default):
        return build(*args)


def replayed(tensor, step):
    (graph := torch.cuda.CUDAGraph()).capture_begin()
    try:
        step()
    finally:
        graph.capture_end()
    graph.replay()
    graph.replay()
    return tensor


def graph_of_a_changing_step():
    """The capture adds nothing, and each replay adds what the first call did."""
    total, numbers = torch.zeros(1, device="cuda"), iter([1, 10, 100])
    return replayed(total, lambda: total.add_(torch.full_like(total, next(numbers)))).item()


def outcome(expression):
    names = globals() | {"host": torch.ones(3), "gpu": torch.ones(3, device="cuda")}
    with counting() as counts:
        error = toy.error_of(lambda: names.update(result=eval(expression, names)))
    return error or (names["result"].device.type, len(counts.waits))


def planted(folder, module):
    def left_on_the_host(values, device, dtype=None):
        return torch.as_tensor(values, dtype=dtype)

    training_cases.make_models(folder, "llama")
    with mock.patch(f"{module}.to_device", left_on_the_host):
        return toy.error_of(partial(training_cases.train, folder, training_cases.Case(PLANTED[module], "naive")))


def update(family, budget):
    """The counts of an update in fp16, and its gradient's distance from that of plain transformers on the host."""
    plain = tiny_model(family, **{"router_aux_loss_coef": 0.0} if family == "gpt_oss" else {})
    strategy = toy.strategy_named("naive", "fp16", initial_scale=256)
    actor, optim = strategy.prepare(toy.with_adam(Actor(deepcopy(plain))))
    for _ in range(2):  # the first also checks the attention kernel
        optim.zero_grad()
        with counting() as counts:
            run_objectives(actor, [cross_entropy(some_groups(), "nll")], strategy.world, budget, optim)
    (-plain_log_probs(plain, some_groups()).mean()).backward()
    found = {name: gradient.cpu() for name, gradient in toy.whole_gradients(optim).items()}
    return counts, distance(found, gradients(plain, "model."))


def decoding(family):
    """After the prompts are read: the counts of each `collect`, and the requests that it ends."""
    sampler, found = ActorSampler(Actor(tiny_model(family)).cuda()), []
    with sampler.sampling(SamplingConfig(top_p=0.9, repetition_penalty=1.1)):
        for key in (1, 2):
            sampler.submit(Request(key, (key, 5, 6), key, 3 * BURST))
        sampler.collect()
        while sampler.running:
            with counting() as counts:
                found.append((counts, [response.id for response in sampler.collect()]))
    return found


def sampled(family):
    actor, settings = Actor(tiny_model(family)), {"stop_token_ids": STOPS[:20], "repetition_penalty": 1.2, "top_p": 0.9}
    return sample(actor, requests(), **settings), sample(actor.cuda(), requests(), **settings)


def matmul_precisions():
    found = []
    for tf32 in (False, True):
        toy.strategy_named("naive", tf32=tf32)
        found.append(torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    return found


def cases(folder):
    yield ("rules",), lambda: {expression: outcome(expression) for expression in RULES}
    yield ("graph",), graph_of_a_changing_step
    yield from ((("planted", module), partial(planted, folder, module)) for module in PLANTED)
    yield from ((("varlen", family), partial(update, family, 4096)) for family in VARLEN)
    yield ("micro-batches",), partial(update, "llama", 12)
    yield from ((("sampled", family), partial(sampled, family)) for family in SAMPLED)
    yield from ((("decoding", family), partial(decoding, family)) for family in SAMPLED)
    yield ("tf32",), matmul_precisions
    yield from training_cases.cases(folder)  # here they need no launch of their own
