"""Runs of every trainer. As a script under the first release it leaves each one whole, and stopped half-way."""

import os
import signal
import sys
from contextlib import suppress

import torch

from coach import trainers
from coach.callbacks import Callback
from coach.cli.main import main
from coach.models import Actor, Critic, load_tokenizer
from coach.strategies import HybridAdam, NaiveStrategy

_ROWS = "--data pairs.jsonl --eval_data others.jsonl --batch_size 4 --max_steps 6"
_ONLINE = f"{_ROWS} --reward released_cases.py:even --max_new_tokens 6"
_ENV = "--env released_cases.py:Echo --max_new_tokens 3"
COMMANDS = {
    "sft": f"sft {_ROWS} --lr_schedule cosine",
    "rm": f"rm {_ROWS}",
    "dpo": f"dpo {_ROWS} --lora_rank 2",
    "ppo": f"ppo {_ONLINE} --kl_target 1 --kl_horizon 8 --ptx_data pairs.jsonl --mini_batch_size 3",
    "grpo": f"grpo {_ONLINE} --num_samples 3",
    "trpa": f"trpa {_ONLINE} --num_samples 3 --mini_batch_size 6",
    "episodes": f"grpo {_ENV} --num_samples 3 --batch_size 2 --max_steps 6",
    # Exploration is greedy. Under the default seed two logits are one bit apart, so rounding would pick the token.
    "agent": f"agent {_ENV} --sft_epochs 1 --sft_batch_size 4 --rounds 2 --batch_size 2 --max_steps 6 --ipr_loss paper"
    " --seed 1",
}
NAMES = [*COMMANDS, "colossalchat"]


def even(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


class Echo:
    def tasks(self, split):
        return {"train": range(8), "validation": range(8, 10), "test": range(10, 12)}[split]

    def reset(self, task):
        self.left = 2
        return [{"role": "user", "content": str(task)}]

    def step(self, message):
        from coach.environments import Step

        self.left -= 1
        return Step([{"role": "user", "content": "more"}], min(len(message["content"]), 20) / 40, not self.left)

    def expert(self, task):
        return ["the film was good and the story"] * 2

    def close(self):
        pass


class Preempt(Callback):
    def on_step_end(self, metrics):
        if self.trainer.config.output.startswith("stopped") and metrics["step"] == 3 and os.environ.get("PREEMPT"):
            os.kill(os.getpid(), signal.SIGTERM)


def run(name, output):
    if name in COMMANDS:
        shared = "--pretrain base --precision fp32 --lr 1e-3 --report false --callback released_cases.py:Preempt"
        return main([*f"{COMMANDS[name]} {shared} --output {output}".split()])
    strategy = NaiveStrategy(precision="fp32")
    actor, critic = Actor.from_pretrained("base"), Critic.from_pretrained("base")
    (actor, actor_optim), (critic, critic_optim), reference = strategy.prepare(
        *((model, HybridAdam(model.parameters(), lr=1e-3)) for model in (actor, critic)), Actor.from_pretrained("base")
    )
    settings = {"tokenizer": load_tokenizer("base"), "output": output, "report": False, "callbacks": [Preempt()]}
    settings |= {"max_length": 12, "experience_batch_size": 2, "train_batch_size": 3}
    trainer = trainers.PPOTrainer(strategy, actor, critic, even, reference, actor_optim, critic_optim, **settings)
    return trainer.fit(torch.arange(5, 65).view(-1, 6), num_episodes=3, max_timesteps=3, update_timesteps=2)


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["PREEMPT"] = "1"
    for name in sys.argv[1:]:
        run(name, f"whole/{name}")
        with suppress(SystemExit):
            run(name, f"stopped/{name}")
