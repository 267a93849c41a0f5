# kk_grpo_published.yaml with vLLM as the sampler, as in the published run. It needs the extra vllm.
# It has not been run at this size.
#
#   torchrun --nproc_per_node 8 -m coach grpo --config examples/recipes/kk_grpo_published_vllm.yaml
#
# The paths stand for your copies of Logic-RL's puzzles. `python examples/knights_and_knaves.py data/kk` generates
# others in the same layout. The files' data_source picks the rule kk.
pretrain: Qwen/Qwen2.5-7B-Instruct-1M
data: [data/kk/train.parquet]
eval_data: [data/kk/test.parquet]
output: runs/kk_grpo_vllm
strategy: fsdp
precision: bf16
offload: true
gradient_checkpointing: true
sampler: vllm
max_length: 4496

batch_size: 4
max_prompt_length: 400
max_new_tokens: 4096
temperature: 1.0
lr: 4.0e-7
num_samples: 8
epochs: 12
kl_coef: 0.001
kl_form: low_var_kl
entropy_coef: 0.001

eval_greedy: true
eval_steps: 100
save_steps: 100
