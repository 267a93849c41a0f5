"""The newer methods and a user's own through `coach.train`, under several strategies."""

from functools import partial
from itertools import product

import coach
from coach.keys import derive_key
from coach.plugins import load_plugin
from coach.sampling import Response, Sampler
from tests import launch, toy
from tests.tiny import tiny_model, tiny_tokenizer

NCA = f"{launch.ROOT}/examples/custom_algorithm.py:NCA"
PAIRS = [{"prompt": f"the film {n}" * n, "chosen": " was good" * (1 + n % 3), "rejected": " bad"} for n in range(1, 9)]
UNPAIRED = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n % 3 == 0} for n, row in enumerate(PAIRS)]
SAMPLED = {"reward": toy.even_share, "max_new_tokens": 6, "stop_token_ids": toy.STOP_IDS, "num_samples": 3}
METHODS = {
    "kto": ("kto", {"data": UNPAIRED}),
    "kto-pairs": ("kto", {"lora_rank": 2}),
    "distill": ("distill", {"divergence": "jsd"}),
    "distill-samples": ("distill", {"on_policy": True, "max_new_tokens": 5, "lora_rank": 2}),
    "orpo": ("dpo", {"loss": "orpo", "reference": None}),
    "simpo": ("dpo", {"loss": "simpo", "reference": None}),
    "online-dpo": ("online_dpo", SAMPLED),
    "rejection-sampling": ("rejection_sampling", SAMPLED | {"reference": None}),
    "reinforce": ("grpo", SAMPLED | {"advantage": "reinforce_pp", "num_samples": 1, "kl_coef": 0.1, "min_p": 0.1}),
    "following": ("grpo", SAMPLED | {"ref_sync_steps": 1, "ref_sync_alpha": 0.6, "kl_coef": 0.1}),
    "reinforce-baseline": ("grpo", SAMPLED | {"advantage": "reinforce_pp_baseline", "kl_coef": 0.1}),
    "dual-clip": ("grpo", SAMPLED | {"eps_clip": 0.005, "dual_clip": 1.01, "ppo_epochs": 2}),
    "streaming": ("sft", {"streaming": True, "shuffle_buffer": 5, "reference": None}),
}
CASES = [(method, strategy) for method in METHODS for strategy in ("ddp", "fsdp")[method not in list(METHODS)[:4] :]]
CASES += [("distill", name) for name in toy.COLOSSAL] + [(name, "colossalai_zero2") for name in ("kto", "following")]
OTHER_CASES = [case for case in product(METHODS, toy.STRATEGIES[1:]) if case not in CASES]


class ByKey(Sampler):
    """The same tokens whatever the weights. In bf16 a rounding would now and then change a real draw."""

    exact = True

    def update_weights(self, actor, version):
        self.version, self.responses = version, []

    def submit(self, request):
        ids = [20 + derive_key(request.key, n) % 50 for n in range(2 + request.key % 4)]
        self.responses.append(Response(request.id, ids, [0.0] * len(ids), True, self.version))

    def collect(self):
        responses, self.responses = self.responses, []
        return responses


def train(algorithm, output, strategy="naive", **settings):
    usual = {"pretrain": tiny_model("llama"), "tokenizer": tiny_tokenizer(), "data": PAIRS, "batch_size": 4, "lr": 1e-3}
    usual |= {"precision": "bf16" if "gemini" in strategy else "fp32", "progress": False, "report": False}
    return coach.train(algorithm, output=output, strategy=strategy, **usual | settings)


def train_method(method, output, strategy, **changes):
    name, settings = METHODS[method]
    # A reference that is sure of other tokens gives KTO a KL above 0.
    frozen = {"teacher" if name == "distill" else "reference": tiny_model("llama", seed=2, initializer_range=0.25)}
    # With its usual epsilon, Adam makes whole steps of gradients that are rounding alone.
    settings = frozen | settings | {"adam_eps": 1e-3, "max_steps": 2, "micro_batch_tokens": 12} | changes
    return train(name, output, strategy, **{key: value for key, value in settings.items() if value is not None})


def two_steps(folder, method, strategy, like=None, **changes):
    """`like` is the strategy that this run is compared with."""
    if "gemini" in (like or strategy) and "max_new_tokens" in METHODS[method][1]:
        changes["sampler"] = ByKey()
        if method == "dual-clip":  # bf16 rounds ratios by more than that clip is wide
            changes |= {"eps_clip": 0.9, "dual_clip": 3}
    with toy.recorded_gradients() as gradients:
        run = train_method(method, folder / f"{method}-{strategy}", strategy, **changes)
    return gradients, toy.logged(run.output)


def resumed_method(folder, method, strategy):
    run = partial(train_method, method, strategy=strategy, max_steps=3)
    whole, broken = (folder / f"{name}-{method}-{strategy}" for name in ("whole", "broken"))
    run(broken, callbacks=toy.StopAt(2))
    return len(toy.logged(broken)), *((run(out).model.state_dict(), toy.logged(out)) for out in (whole, broken))


def resumed(folder):
    whole = train(NCA, folder / "whole", "fsdp", max_steps=4)
    train(load_plugin(NCA), folder / "broken", "fsdp", max_steps=4, callbacks=toy.StopAt(2))
    stopped = len(toy.logged(folder / "broken"))
    again = train(NCA, folder / "broken", "fsdp", max_steps=4)
    return stopped, *((toy.logged(run.output), run.model.state_dict()) for run in (whole, again))


def cases(folder, which="gradients"):
    if toy.strategy_named("ddp").world_size == 2:
        yield ("resumed",), partial(resumed, folder)
    elif which == "resumes":
        yield from ((("resume", *case), partial(resumed_method, folder, *case)) for case in CASES + OTHER_CASES)
    elif which == "other gradients":
        yield from ((case, partial(two_steps, folder, *case)) for case in OTHER_CASES)
    else:
        yield from ((case, partial(two_steps, folder, *case)) for case in CASES)
        yield ("resume", "orpo", "ddp"), partial(resumed_method, folder, "orpo", "ddp")
