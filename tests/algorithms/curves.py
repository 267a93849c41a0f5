"""Each method's metrics over eight steps in fp32. After a deliberate change: `python -m tests.algorithms.curves`."""

import json
import tempfile
from pathlib import Path

from coach.cli.main import main
from tests import toy
from tests.tiny import tiny_folder

RECORDED = Path(__file__).with_suffix(".json")

_WORDS = "the film was good and the story was bad but the answer is that this user likes".split()  # noqa: SIM905
_ROWS = [
    {"prompt": " ".join(_WORDS[n : n + 1 + n % 4]), "chosen": " good" * (1 + n % 3), "rejected": f" {_WORDS[-n]}"}
    for n in range(14)
]
_REWARD = "def even(completion_ids):\n    return [sum(t % 2 == 0 for t in ids) / len(ids) for ids in completion_ids]\n"
_ROWS_FLAGS = "--data {0}/pairs.jsonl --eval_ratio 0.2 --eval_steps 4 --batch_size 4"
_ONLINE = f"{_ROWS_FLAGS} --reward {{0}}/reward.py:even --max_new_tokens 8 --stop_token_ids " + " ".join(
    map(str, toy.STOP_IDS)
)
_ENV = f"--env {Path(__file__).parents[1]}/environments/scripted.py:Count --batch_size 2 --max_new_tokens 4"
COMMANDS = {
    "sft": f"sft {_ROWS_FLAGS} --lr_schedule cosine --warmup_steps 2",
    "rm": f"rm {_ROWS_FLAGS} --center_coef 0.1",
    "dpo": f"dpo {_ROWS_FLAGS} --sft_coef 0.5 --cache_reference",
    "ipo-lora": f"dpo {_ROWS_FLAGS} --loss ipo --lora_rank 2",
    "ppo": f"ppo {_ONLINE} --mini_batch_size 3 --kl_target 1 --kl_horizon 8 --critic_only_steps 1 --critic_lr 3e-3 "
    "--ptx_data {0}/pairs.jsonl",
    "grpo": f"grpo {_ONLINE} --num_samples 3",
    "dapo": f"grpo {_ONLINE} --num_samples 3 --mini_batch_size 6 --ppo_epochs 2 --eps_clip_high 0.28 --kl_coef 0 "
    "--replace_equal_groups --leave_out_truncated --entropy_coef 0.01 --loss_average response",
    "trpa": f"trpa {_ONLINE} --num_samples 3 --mini_batch_size 6",
    "grpo-episodes": f"grpo {_ENV} --num_samples 3",
    "ppo-episodes": f"ppo {_ENV}",
}


def curve(name, folder):
    """The lines of metrics.jsonl, without times."""
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in _ROWS))
    (folder / "reward.py").write_text(_REWARD)
    model, output = tiny_folder(folder / "model", "llama"), folder / name
    shared = "--max_steps 8 --lr 1e-3 --precision fp32 --micro_batch_tokens 32 --progress false --report false"
    main([*f"{COMMANDS[name].format(folder)} {shared}".split(), "--pretrain", model, "--output", str(output)])
    return toy.logged(output)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        curves = {name: curve(name, Path(temporary)) for name in COMMANDS}
    columns = {
        name: {key: [float(f"{row[key]:.7g}") for row in rows if key in row] for key in sorted(rows[-1])}
        for name, rows in curves.items()
    }
    lines = (f' "{name}/{key}": {json.dumps(values)}' for name in columns for key, values in columns[name].items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
