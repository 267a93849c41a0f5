# TRPA in place of kk_cpu_grpo.yaml. The levels come from the rule kk.
#   coach trpa --config examples/recipes/kk_cpu_trpa.yaml
pretrain: runs/kk-sft/model
data: [puzzles/train.parquet]
eval_data: [puzzles/test.parquet]
output: runs/kk-trpa
batch_size: 32
num_samples: 8
max_new_tokens: 12
stop_strings: ["</answer>"]
max_steps: 200
lr: 1.0e-3
beta: 2  # at the published 0.1 nothing holds the policy, and its samples stop differing
eval_greedy: true
eval_steps: 100
