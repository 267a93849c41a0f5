"""PPO in ColossalChat's manner: torchrun --nproc_per_node 2 examples/train_ppo.py --strategy colossalai_gemini

With neither --model nor --pretrain this is the demo, in which distilgpt2 learns to continue reviews positively.
With --model alone it trains a small random model on random prompts, offline.
"""

import argparse
import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from coach import CoachError, exit_on_error, models
from coach.callbacks import SaveCheckpoint
from coach.data import DataConfig, load_prompts
from coach.rewards import load_reward
from coach.strategies import HybridAdam, StrategyConfig, make_strategy
from coach.trainers import PPOTrainer

FAMILIES: dict[str, tuple[type, type]] = {
    "gpt2": (models.GPTActor, models.GPTCritic),
    "bloom": (models.BLOOMActor, models.BLOOMCritic),
    "opt": (models.OPTActor, models.OPTCritic),
    "roberta": (models.RoBERTaActor, models.RoBERTaCritic),
    "llama": (models.LlamaActor, models.LlamaCritic),
}
DEMO_MODEL = "distilbert/distilgpt2"
DEMO_REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DEMO_DATA = Path(__file__).parent / "demo"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--strategy", default="auto", help="naive, ddp, colossalai_gemini, colossalai_zero2 or fsdp")
    add("--precision", default="auto", help="fp32, bf16 or fp16")
    add("--seed", type=int, default=42, help="decides new weights, the order of the prompts and the samples")
    add("--model", choices=FAMILIES, help="the model's family")
    add("--pretrain", help="a hub name or a folder")
    add("--data", help="a file of prompts; without one, the demo's review openings")
    add("--reward", help="a reward model, a classifier or file.py:function; without one, the demo's classifier")
    add("--output", help="the run folder; without one, a new one under runs/")
    add("--save_path", help="also save the actor here: as a state dict if it ends in .pt, or else as a folder")
    add("--need_optim_ckpt", nargs="?", const=True, default=False, type=is_true, help="also save the actor's optimizer")
    add("--num_episodes", type=int, default=16, help="episodes to train for")
    add("--max_timesteps", type=int, default=1, help="timesteps in an episode")
    add("--update_timesteps", type=int, default=1, help="learn after so many timesteps")
    add("--max_epochs", type=int, default=1, help="passes over the buffer")
    add("--train_batch_size", type=int, default=24, help="responses in an update, over all ranks")
    add("--experience_batch_size", type=int, default=48, help="prompts in a timestep, over all ranks")
    add("--max_new_tokens", type=int, default=20, help="the most tokens in a response")
    add("--lr", type=float, help="the learning rate; without one 5e-5, and 1e-3 with LoRA or a random model")
    add("--lora_rank", type=int, default=0, help="train LoRA adapters of this rank")
    add("--save_ckpt_path", help="write checkpoints into this folder")
    add("--save_ckpt_interval", type=int, default=1, help="episodes between them")
    return parser.parse_args()


def is_true(text: str) -> bool:
    return bool(["false", "true", "0", "1"].index(text.lower()) % 2)


def share_of_even_ids(completion_ids: list[list[int]]) -> list[float]:
    """A reward that a random model can learn."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


@exit_on_error()
def main() -> None:
    args = parse_arguments()
    strategy = make_strategy(StrategyConfig(strategy=args.strategy, precision=args.precision, seed=args.seed))
    source: dict[str, Any]
    prompts: Any
    if offline := bool(args.model and not args.pretrain):
        if args.data:
            raise CoachError("a random model has no tokenizer to read --data with: give --pretrain too")
        if strategy.rank == 0:
            print(f"No --pretrain: training a small random {args.model} model on random prompts, offline.")
        source, tokenizer = {"config": models.small_config(args.model)}, None
        prompts, held_out = torch.randint(3, source["config"].vocab_size, (320, 12)).split([256, 64])
    else:
        source = {"pretrained": args.pretrain or DEMO_MODEL}
        tokenizer = models.load_tokenizer(source["pretrained"])
        prompts, held_out = (args.data, None) if args.data else (DEMO_DATA / "prompts.txt", DEMO_DATA / "held_out.txt")
        load_prompts(prompts, held_out, tokenizer, DataConfig(), seed=args.seed)  # find a bad file before any loading
    reward = load_reward(args.reward or (share_of_even_ids if offline else DEMO_REWARD), strategy=strategy)

    with strategy.model_init_context():
        if args.model:
            actor, critic = (kind(**source, lora_rank=args.lora_rank) for kind in FAMILIES[args.model])
        else:
            actor = models.Actor.from_pretrained(source["pretrained"], lora_rank=args.lora_rank)
            critic = models.Critic.from_pretrained(source["pretrained"], lora_rank=args.lora_rank)
        initial_model = None if args.lora_rank else deepcopy(actor)
    lr = args.lr or (1e-3 if args.lora_rank or offline else 5e-5)
    (actor, actor_optim), (critic, critic_optim) = strategy.prepare(
        (actor, HybridAdam(actor.parameters(), lr=lr)), (critic, HybridAdam(critic.parameters(), lr=lr))
    )

    output = Path(args.output or strategy.new_run_folder("ppo"))
    trainer = PPOTrainer(
        strategy,
        actor,
        critic,
        reward,
        initial_model,
        actor_optim,
        critic_optim,
        tokenizer=tokenizer,
        callbacks=[SaveCheckpoint(args.save_ckpt_path, args.save_ckpt_interval)] if args.save_ckpt_path else [],
        output=str(output),
        max_epochs=args.max_epochs,
        train_batch_size=args.train_batch_size,
        experience_batch_size=args.experience_batch_size,
        max_new_tokens=args.max_new_tokens,
        kl_coef=0.01,
    )
    trainer.fit(prompts, args.num_episodes, args.max_timesteps, args.update_timesteps, eval_data=held_out)

    if args.save_path:
        trainer.save_model(args.save_path, only_rank0=True)
    if args.need_optim_ckpt:
        strategy.save_optimizer(actor_optim, output / "actor_optim.pt", only_rank0=True)
    if held_out is not None and strategy.rank == 0:
        compare(output / "samples.jsonl", sentiment=not (offline or args.reward))


def compare(path: Path, sentiment: bool) -> None:
    """Print the held-out samples of the first and the last evaluation."""
    samples = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    for title, step in (("Before", samples[0]["step"]), ("After", samples[-1]["step"])):
        rows = [row for row in samples if row["step"] == step and row["reward"] is not None]
        reward, kl = (sum(row[name] for row in rows) / max(1, len(rows)) for name in ("reward", "kl"))
        share = f"{sum(row['reward'] > 0.5 for row in rows) / len(rows):.1%} positive, " if sentiment else ""
        print(f"\n{title}, on {len(rows)} held-out prompts: {share}mean reward {reward:.3f}, KL {kl:.2f} per response")
        for row in rows[:: len(rows) // 6 + 1]:
            if isinstance(row["response"], str):
                print(f"  {row['reward']:.2f}  {row['prompt']} | {' '.join(row['response'].split())}")


if __name__ == "__main__":
    main()
