# One round of IPR on a sample of WebShop's products, cut down for a CPU: short episodes and small batches.
# benchmarks/agent_webshop.py splits the tasks by product, and runs this beside its controls. See docs/results.md.
#
# The paths stand for your copies of the files.
pretrain: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/agent_webshop_small
system_prompt: You shop.

env: shop
env_args:
  products: data/webshop/items_shuffle_100.json
  attributes: data/webshop/items_ins_v2_100.json
  test: 30
  validation: 30
env_threads: 1  # the shop computes in Python
max_rows: 30
max_turns: 6  # a demonstration takes 3 to 5
max_new_tokens: 64
max_length: 2560

sft_epochs: 2
sft_batch_size: 1
sft_lr: 3.0e-4
sft_warmup_ratio: 0.1

rounds: 1
num_samples: 5

epochs: 1
batch_size: 2
lr: 3.0e-5
lr_schedule: linear
