# PPO on a CPU: distilgpt2 learns to continue review openings positively. docs/results.md has the result.
#
#   coach ppo --config examples/recipes/ppo_cpu.yaml
pretrain: distilbert/distilgpt2
reward: [distilbert/distilbert-base-uncased-finetuned-sst-2-english]
data: [examples/demo/prompts.txt]
eval_data: [examples/demo/held_out.txt]
max_new_tokens: 20
max_steps: 20
kl_coef: 0.03
