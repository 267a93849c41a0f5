"""A workload in TRL: one batch a step, no activation checkpointing, and otherwise its default settings."""

from functools import partial
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from benchmarks.against_trl import episodes
from benchmarks.against_trl.turns import Turn
from benchmarks.against_trl.workloads import KL_COEF, LR, PPO_EPOCHS, Run, Workload, even_share, rows_of


class Timing(TrainerCallback):
    """Reports each step."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._turn.done()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._turn.done()


def ppo_trainer(workload: Workload, rows: list[dict[str, str]], shared: dict[str, Any], **given: Any) -> Any:
    """PPO is in older releases only."""
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = given["processing_class"]
    tokenizer.add_special_tokens({"pad_token": tokenizer.convert_ids_to_tokens(0)})  # no prompt has it
    tokenizer.padding_side = "left"
    shared |= {"total_episodes": len(rows), "num_ppo_epochs": PPO_EPOCHS, "kl_coef": KL_COEF, "temperature": 1.0}
    shared |= {"response_length": workload.response[1], "stop_token": "eos", "num_sample_generations": 0}
    policies = {name: AutoModelForCausalLM.from_pretrained(workload.model) for name in ("model", "ref_model")}
    scorers = {
        name: AutoModelForSequenceClassification.from_pretrained(workload.model, num_labels=1)
        for name in ("reward_model", "value_model")
    }
    data = Dataset.from_list([{"input_ids": tokenizer(row["prompt"])["input_ids"]} for row in rows])
    return PPOTrainer(PPOConfig(**shared), train_dataset=data, **policies, **scorers, **given)


def between_turns(tokenizer: Any, observation: list[episodes.Message]) -> list[int]:
    """What the chat template puts between the text of one turn and that of the next."""
    before = [{"role": "user", "content": "a"}, {"role": "assistant", "content": (mark := "THE TURN")}]
    text = tokenizer.apply_chat_template(before + observation, add_generation_prompt=True, tokenize=False)
    return tokenizer(text.partition(mark)[2], add_special_tokens=False)["input_ids"]


def play(turns: int, rows: dict[str, dict[str, str]], prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """The `rollout_func`. TRL's tool loop goes on only after a tool call, which random words do not lead to.

    As in that loop, a turn is one call of the trainer's own generation for all episodes, and sampled ids are kept.
    """
    tokenizer = trainer.processing_class
    starts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=True)["input_ids"]
    ids, masks, rewards = [list[int]() for _ in prompts], [list[int]() for _ in prompts], [0.0] * len(prompts)
    for turn in range(1, turns + 1):
        contexts = [start + rest for start, rest in zip(starts, ids, strict=True)]
        for index, action in enumerate(trainer._generate_single_turn(contexts, None, {}, 1)[0]):
            rewards[index] += episodes.reward_of(tokenizer.decode(action, skip_special_tokens=True).strip())
            observation = episodes.observation(rows[prompts[index][0]["content"]], turn)
            read = between_turns(tokenizer, observation) if observation else []
            read = read[1:] if read[:1] == action[-1:] else read  # the model may have ended its turn itself
            ids[index] += action + read
            masks[index] += [1] * len(action) + [0] * len(read)
    return {"prompt_ids": starts, "completion_ids": ids, "logprobs": None, "env_mask": masks, "outcome": rewards}


def outcome_reward(outcome: list[float], **_: Any) -> list[float]:
    """What `play` added up."""
    return outcome


def main(run: Run) -> None:
    turn, workload, tokenizer = Turn(), run.workload, AutoTokenizer.from_pretrained(run.model)
    rows: list[dict[str, Any]] = rows_of(workload, tokenizer, run.steps)
    shared: dict[str, Any] = {"output_dir": run.folder, "use_cpu": True, "learning_rate": LR}
    shared |= {"bf16": run.precision == "bf16", "torch_compile": run.compile == "true"}
    shared |= {"per_device_train_batch_size": workload.rows * workload.samples, "gradient_checkpointing": False}
    shared |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    given: dict[str, Any] = {"processing_class": tokenizer, "callbacks": [Timing(turn)]}
    if workload.trainer == "ppo":
        ppo_trainer(workload, rows, shared, **given).train()
        return
    shared |= {"max_steps": run.steps, "model_init_kwargs": {"dtype": torch.float32}}
    if workload.trainer == "grpo":
        shared |= {"num_generations": workload.samples, "max_completion_length": workload.response[1], "beta": KL_COEF}
        shared["shuffle_dataset"], given["reward_funcs"] = False, even_share
    else:
        shared["train_sampling_strategy"] = "sequential"
    if workload.turns > 1:
        given["rollout_func"] = partial(play, workload.turns, {row["prompt"]: row for row in rows})
        given["reward_funcs"], rows = outcome_reward, [{"prompt": episodes.opening(row)} for row in rows]
        # All episodes are played together. Eight in one backward pass would not fit beside coach in 23 GiB.
        shared |= {
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": workload.rows * workload.samples // 4,
        }
    if workload.lora_rank:
        given["peft_config"] = LoraConfig(r=workload.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer, config = (getattr(trl, workload.trainer.upper() + kind) for kind in ("Trainer", "Config"))
    trainer(run.model, args=config(**shared), train_dataset=Dataset.from_list(rows), **given).train()


if __name__ == "__main__":
    main(Run.from_command_line())
