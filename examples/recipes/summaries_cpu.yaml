# Token-weighted SFT on generated rows in the layouts of Mind2Web and MoTIF, small enough for a CPU.
#
#   python examples/action_summaries.py actions
#   coach sft --config examples/recipes/summaries_cpu.yaml
#
# docs/results.md has the command for the similarity score.
pretrain: distilbert/distilgpt2
data: [actions/train/mind2web.json, actions/train/motif]
eval_data: [actions/test/mind2web.json, actions/test/motif]
prompt_file: examples/recipes/summaries_prompt.txt
action_weight: 2
output: runs/summaries
batch_size: 8
max_steps: 20
lr: 2.0e-4
