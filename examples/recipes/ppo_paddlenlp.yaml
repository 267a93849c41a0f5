# PaddleNLP's published settings for PPO, on eight GPUs. Not run at this size.
#
#   torchrun --nproc_per_node 8 -m coach ppo --config examples/recipes/ppo_paddlenlp.yaml
#
# PaddleNLP halves the actor's loss when the pretraining loss is on. coach does not, which Adam and clipping all but hide.
pretrain: runs/sft/model  # these four are yours to fill in
reward: [runs/rm/model]  # the critic starts from it
data: [prompts.jsonl]
ptx_data: [supervised.jsonl]
strategy: colossalai_gemini
gradient_checkpointing: true

batch_size: 128  # 16 prompts a device
mini_batch_size: 128
top_p: 0.8
max_new_tokens: 128

kl_coef: 0.02
eps_clip: 0.2
score_clip: 50
value_clip: 5
gamma: 1
gae_lambda: 0.95
whiten_advantages: false
ptx_coef: 16

lr: 1.0e-5
lr_schedule: cosine
warmup_ratio: 0.03
weight_decay: 0.01
critic_lr: 5.0e-6
critic_lr_schedule: constant
critic_weight_decay: 0
