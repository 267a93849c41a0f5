# IPR on the generated shop, with a Llama of 125,000 weights that starts from scratch. It needs no download.
# docs/results.md has its figures and controls. From the repository's root:
#
#   coach agent --config examples/recipes/agent_shop.yaml
#
# By our choice three in four demonstrations leave the size out, and the SFT agent copies that. The gain comes from
# undoing it. With haste 0, SFT alone solves the shop.
pretrain: examples/recipes/agent_shop
from_scratch: true
output: runs/agent_shop
seed: 1

env: shop
env_args:
  seed: 1
  haste: 0.75
env_threads: 1  # the shop computes in Python
eval_tasks: 500
max_new_tokens: 16

adam_beta2: 0.98
weight_decay: 0.1
save_steps: 500

sft_epochs: 32
sft_batch_size: 8
sft_lr: 5.0e-3
sft_eval_epochs: 2

rounds: 3
explore_trajectories: 500

epochs: 2
batch_size: 16
lr: 5.0e-4
lr_schedule: linear
beta: 0.3
