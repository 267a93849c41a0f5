# The first half of a recipe for a CPU: a tiny model learns the format of an answer. docs/results.md has the figures.
#   python examples/knights_and_knaves.py puzzles --train 8000 --test 1000 --names Ada Ben Cora --no_reasoning --tiny_model
#   coach sft --config examples/recipes/kk_cpu_sft.yaml
pretrain: puzzles/tiny
from_scratch: true
data: [puzzles/sft.parquet]
output: runs/kk-sft
batch_size: 32
max_steps: 60
lr: 3.0e-3
warmup_steps: 10
