# coach's public interface: what the manual and the examples show, or showed in a release.
# test_interface.py checks that every entry still holds. When the docs show something new, add it here.
# Removing or changing an entry breaks users' code, and needs an upgrade step in CHANGELOG.md.

# Importable names, by module. A signature is a call that must keep working: the parameters before `*` keep their
# order, and all keep their names and defaults. `...` stands for any default. Further optional parameters may exist.
python:
  coach:
    - CoachError
    - exit_on_error()
    - train
  coach.errors:
    - exit_on_error()
  coach.agents:
    - IPRConfig(*, pretrain, output=..., sft_epochs=3, rounds=4, max_rows=None, eval_tasks=None, lr=None, sft_lr=None)
    - IPRPipeline(strategy, make_env, config, *, data=None, tokenizer=None, callbacks=())
    - IPRPipeline.__enter__()
    - IPRPipeline.experts()
    - IPRPipeline.explore(number)
    - IPRPipeline.step_rewards(number)
    - IPRPipeline.pairs(number)
    - IPRPipeline.train(number)
    - IPRPipeline.evaluate(number, split)
    - IPRPipeline.report()
    - IPRPipeline.run()
  coach.algorithms:
    - Algorithm.{rows,models,needs_reference,extra_data,lr}
    - Algorithm.objectives(batch)
    - Algorithm.score(role, groups, per="token")
    - Algorithm.log(**metrics)
    - Algorithm.draw(name, count, /)
    - Algorithm.state_dict()
    - Algorithm.load_state_dict(state)
    - Algorithm.finish()
    - OnlineAlgorithm.{needs_old_log_probs,whole_groups}
    - OnlineAlgorithm.advantages(experience, samples)
    - OnlineAlgorithm.prepare(rollouts)
    - OnlineAlgorithm.reward(sample)
    - OnlineAlgorithm.sequence_objective(batch, name, loss)
    - Objective(groups, loss, terms, inputs=..., *, per="token", role=..., temperature=1, entropy=False,
      from_logits=None, frozen=None)
    - Term(count, coefficient=1)
    - Trained(kind=..., /)
    - Frozen()
    - "{Train,Online,Group,Sampling}Config"
    - TrainConfig.{check_positive,check_at_least,check_within,refuse}
    - "{Batch,CoachError,Experience,Group,Rollout}"
    - Experience.per_token
    - Rollout.with_advantage
    - by_prompt(samples, /)
  coach.callbacks:
    - EarlyStopping(metric=None, patience=3, min_delta=0, mode=None)
    - PerformanceEvaluator(*, ignore_episodes=0)
    - SaveCheckpoint(path, interval, strategy=None, actor=None, critic=None, actor_optim=None, critic_optim=None)
    - WeightsAndBiases(**options)
    - Callback.on_fit_start()
    - Callback.on_fit_end()
    - Callback.on_episode_start(episode)
    - Callback.on_episode_end(episode)
    - Callback.on_make_experience_start()
    - Callback.on_make_experience_end(experience)
    - Callback.on_learn_epoch_start(epoch)
    - Callback.on_learn_epoch_end(epoch)
    - Callback.on_learn_batch_start()
    - Callback.on_learn_batch_end(metrics, experience)
    - Callback.on_evaluate(metrics, samples)
    - Callback.on_step_end(metrics)
    - Callback.on_stop()
    - Callback.on_pipeline_start()
    - Callback.on_pipeline_end()
    - Callback.on_round_end(metrics)
    - Callback.state_dict()
    - Callback.load_state_dict(state)
  coach.data:
    - Continuation(ids, weights)
    - Group(prefix, continuations)
    - DataConfig(*, max_length=None, eval_ratio=None)
    - Encoder(tokenizer, config=None)
    - Encoder.group(prompt, completions)
    - Rows
    - load_groups(data, eval_data, tokenizer, config, *, seed, pairs)
    - load_prompts(data, eval_data, tokenizer, config, *, seed)
    - sources(*specs)
  coach.environments:
    - Episode
    - EpisodeConfig(*, max_new_tokens=None)
    - EpisodeRunner(actor, make_env, *, tokenizer, config, strategy=None)
    - EpisodeRunner.__enter__()
    - EpisodeRunner.run(starts)
    - EpisodeRunner.tasks(split)
    - Start(task, key, replay=())
    - Step(messages=..., reward=0.0, done=False, invalid=False, errors=...)
    - evaluate_episodes(actor, make_env, *, tokenizer, strategy=None, **settings)
    - load_environment(spec, **args)
    - SQLEnvironment(path, *, train_file=None, test_file="dev.json", databases=None, validation_share=0.1,
      show_schema=False, instructions=..., time_limit=5, memory_limit=512)
    - SQLEnvironment.expert(task)
    - TextWorldEnvironment(path, *, splits=None, instructions=...)
    - TextWorldEnvironment.expert(task)
  coach.environments.shop:
    - ShopEnvironment(*, products=240, goals=None, attributes=None, reviews=None, test=500, validation=1000, seed=0,
      haste=0, instructions=...)
    - write_shop(folder, *, products=240, goals=3500, seed=0, **arguments)
  coach.environments.shop.generator: [DEPARTMENTS, OPTIONS]
  coach.memory:
    - estimate_memory(name, pretrain, /, *, ranks=1, gpu_gib=None, **settings)
  coach.models:
    - Actor(model, *, lora_rank=0, stop_ids=None)
    - Critic(model, value_head, *, lora_rank=0)
    - RewardModel(model, value_head=None, *, lora_rank=0)
    - "{Actor,Critic,RewardModel}.from_pretrained(name, *, from_scratch=False, revision=None, base=None,
      trust_remote_code=False, **options)"
    - "{GPT,BLOOM,OPT,RoBERTa,Llama}{Actor,Critic,RM}(pretrained=None, config=None, checkpoint=False, lora_rank=0,
      lora_train_bias='none')"
    - load_tokenizer(name, *, revision=None, base=None, trust_remote_code=False)
    - small_config(family)
  coach.rewards:
    - load_reward(spec, *, strategy=None, tokenizer=None)
    - write_knights_and_knaves(folder, people=(3,), *, train=None, test=100, seed=0, names=(), worked=True)
  coach.runs:
    - write_report(runs, output=None)
  coach.sampling:
    - Sampler.update_weights(actor, version)
    - Sampler.sampling(config, multi_turn)
    - Sampler.submit(request)
    - Sampler.collect()
    - Sampler.release(id, /)
    - Sampler.close()
    - Sampler.{exact,remote}
    - Request
    - Response(id, ids, log_probs, finished, version)
  coach.strategies:
    - "{Naive,DDP,FSDP}Strategy(*, offload=False, context_parallel=1, tensor_parallel=1, pipeline_parallel=1)"
    - ColossalAIStrategy(stage=3, placement_policy="cuda", *, initial_scale=None, offload=False)
    - StrategyConfig(*, strategy="auto", precision="auto", seed=42)
    - make_strategy(config)
    - Strategy.model_init_context()
    - Strategy.prepare(*items, whole=False)
    - Strategy.backward(loss, model, optimizer)
    - Strategy.optimizer_step(optimizer, max_grad_norm=None)
    - Strategy.new_run_folder(name)
    - Strategy.{save_model,save_adapter}(model, path, only_rank0=False, *, dtype="fp32")
    - Strategy.save_optimizer(optimizer, path, only_rank0=False)
    - Strategy.load_model(model, path)
    - Strategy.load_optimizer(optimizer, path)
    - HybridAdam(model_params, lr=0.001)
    - OptimizerConfig(*, lr=None)
    - make_optimizer(model, config)
  coach.trainers:
    - "{SFT,RewardModel,DPO,PPO,GRPO,TRPA}Config(*, output=None, max_steps=None, epochs=None, batch_size=...,
      lr_schedule='constant', micro_batch_tokens=None, max_grad_norm=1)"
    - RewardModelConfig(*, center_coef=0)
    - DPOConfig(*, beta=0.1, loss="sigmoid", label_smoothing=0, sft_coef=0, sft_reduction="mean", cache_reference=False)
    - "{PPO,GRPO,TRPA}Config(*, num_samples=..., mini_batch_size=..., ppo_epochs=1, max_new_tokens=None, stop_strings=...)"
    - PPOConfig(*, kl_coef=0.03, kl_target=None, kl_horizon=10000, eps_clip=0.2, value_clip=0.4, score_clip=50, gamma=1,
      gae_lambda=0.95, whiten_advantages=True, ptx_coef=1, critic_only_steps=0, critic_lr_schedule=None)
    - GRPOConfig(*, advantage="grpo", policy_loss="clipped", kl_coef=0.001, loss_average="token")
    - TRPAConfig(*, beta=0.1, anisotropy=2.5, tr_kl_coef=0.001, levels="auto")
    - "{SFT,RewardModel,DPO,GRPO,TRPA}Trainer(strategy, model, optim, *, tokenizer, config=None, callbacks=(), **settings)"
    - PPOTrainer(strategy, actor, critic, reward_model, initial_model, actor_optim, critic_optim, *, tokenizer=None,
      **settings)
    - "{SFT,RewardModel,DPO,GRPO,TRPA}Trainer.fit(data, eval_data=None, resume_from=None)"
    - PPOTrainer.fit(prompts=None, num_episodes=None, max_timesteps=None, update_timesteps=None, *, eval_data=None,
      ptx_data=None, resume_from=None)
    - "{SFT,RewardModel,DPO,PPO,GRPO,TRPA}Trainer.save_model(path, only_rank0=False)"
    - generate(actor, prompts, *, tokenizer, strategy=None, **settings)
    - evaluate_loss(actor, data, *, tokenizer, strategy=None, **settings)
    - evaluate_pairs(model, data, *, tokenizer, reference=None, strategy=None, **settings)
    - evaluate_reward(actor, data, reward, *, tokenizer, strategy=None, **settings)
    - evaluate_similarity(actor, data, embedder, *, tokenizer, strategy=None, **settings)
    - export_model(source, output)

# What a trainer's `**settings` take beside the fields of its config, each with a value to try it with.
trainer_keywords:
  DPOTrainer: {reference: null}
  GRPOTrainer TRPATrainer: {reward: gsm8k, reward_weights: [1], env: null, reference: null}
  PPOTrainer:
    {config: null, callbacks: [], reward_weights: [1], env: null, max_epochs: 2, train_batch_size: 8,
     experience_batch_size: 8, eos_token_id: 0, pad_token_id: 0}

# Attributes of the objects that coach hands to a user's code.
attributes:
  run: [output, metrics, model, tokenizer]
  callback.trainer: [step, total_steps, config, strategy, tokenizer, models, optimizers, resumed, request_stop,
    request_checkpoint, check_checkpoint_folder, keep_step]
  callback.pipeline: [config, strategy, round, request_stop]
  strategy: [rank, device]
  experience: [sequences, attention_mask, action_mask, action_log_probs, values, advantages, reward,
    rollouts, groups, tokens]
  rollout: [sample, log_probs, reference_log_probs, advantages, values, returns, importance_weights]
  sample: [score, text, finished, draw]
  episode: [ending, reward, messages, rows]
  rows: [report, fingerprint]
  rule: [levels]
  performance_evaluator: [results]

# Flags with their defaults, by the commands that have them. Every command also has --config and --print_config.
flags:
  sft rm dpo kto ppo grpo trpa distill agent eval generate data export:
    {pretrain: required, revision: null, base: null, trust_remote_code: false}
  sft rm dpo kto ppo grpo trpa distill agent eval generate data:
    {seed: 42, encoding: utf-8, columns: {}, chat_template: null, chat_template_kwargs: {}, system_prompt: null,
     prompt_file: null, max_length: null, max_prompt_length: null, max_rows: null, eval_ratio: null}
  sft rm dpo kto ppo grpo trpa distill agent eval generate: {precision: auto, timeout: 1800}
  sft rm dpo kto ppo grpo trpa distill agent eval: {micro_batch_tokens: null}
  sft rm dpo kto ppo grpo trpa distill agent export: {accept_changes: false, export_dtype: fp32}
  sft rm dpo kto ppo grpo trpa distill agent:
    {output: null, epochs: null, max_steps: null, eval_steps: null, from_scratch: false, progress: true, report: true,
     lr: null, lr_schedule: constant, warmup_steps: 0, warmup_ratio: 0, min_lr_ratio: 0, max_grad_norm: 1,
     adam_beta1: 0.9, adam_beta2: 0.999, adam_eps: 1.0e-8, weight_decay: 0, router_aux_loss_coef: null,
     lora_rank: 0, lora_alpha: null, lora_targets: [], lora_train_modules: [], lora_train_bias: none,
     lora_train_tokens: null, quantize: null, adapter_only: false,
     save_steps: 100, save_minutes: 10, keep_checkpoints: 2, callback: [], callback_args: {},
     strategy: auto, initial_scale: null, deterministic: false, tf32: false, compile: auto, gradient_checkpointing: null,
     streaming: false, shuffle_buffer: 10000,
     context_parallel: 1, tensor_parallel: 1, pipeline_parallel: 1,
     offload: false, offload_parts: [], dry_run: false, dry_run_ranks: null, dry_run_gpu_gib: null, check_memory: true}
  sft rm dpo kto ppo grpo trpa distill: {eval_data: [], resume_from: null, push_to_hub: null, hub_public: false}
  sft rm dpo kto distill data: {data: required}
  sft rm dpo ppo: {batch_size: 32}
  ppo grpo trpa agent eval generate: {data: []}
  ppo grpo trpa distill agent eval generate:
    {max_new_tokens: null, do_sample: true, temperature: 1, top_k: null, top_p: 1, min_p: 0, repetition_penalty: 1,
     stop_token_ids: [], stop_strings: [], cache_tokens: null, sampler: coach, sampler_url: [], sampler_dir: null,
     sampler_timeout: 1800, sampler_tensor_parallel: 1, sampler_args: {}}
  ppo grpo trpa agent eval:
    {env: null, env_args: {}, max_turns: null, invalid_penalty: 0, limit_penalty: 0, error_penalty: null,
     parallel_episodes: 256, env_threads: 16, env_timeout: 600, stall_timeout: null}
  ppo grpo trpa eval:
    {reward: [], reward_weights: [], reward_label: null, normalize_reward: false, reward_timeout: null,
     reward_retries: 2, on_reward_error: stop}
  dpo kto ppo grpo trpa eval: {reference: null}
  ppo grpo trpa:
    {ppo_epochs: 1, unfinished_penalty: 0, eval_samples: 1, eval_greedy: false, max_staleness: 0, sampler_ranks: 0,
     importance_sampling_cap: 3, log_rollouts: 4}
  grpo trpa:
    {batch_size: 8, mini_batch_size: 256, leave_out_truncated: false, replace_equal_groups: false, replace_rounds: 10}
  sft eval data: {action_weight: 1}
  dpo agent: {beta: 0.1, loss: sigmoid, label_smoothing: 0, cache_reference: false}
  rm: {center_coef: 0}
  dpo: {sft_coef: 0, sft_reduction: mean, simpo_beta: 2, simpo_gamma: 0.5}
  online_dpo: {batch_size: 32, num_samples: 2, beta: 0.1, reference: null}
  rejection_sampling: {batch_size: 8, num_samples: 8, min_reward: null}
  kto: {beta: 0.1, desirable_weight: 1, undesirable_weight: 1}
  distill: {teacher: required, divergence: null, beta: 0.5, on_policy: null}
  ppo:
    {num_samples: 1, mini_batch_size: 16, kl_coef: 0.03, kl_target: null, kl_horizon: 10000, eps_clip: 0.2,
     value_clip: 0.4, score_clip: 50, gamma: 1, gae_lambda: 0.95, whiten_advantages: true, ptx_data: [], ptx_coef: 1,
     critic: null, critic_lr: null, critic_weight_decay: null, critic_gradient_checkpointing: null,
     critic_lr_schedule: null, critic_warmup_steps: null, critic_warmup_ratio: null, critic_only_steps: 0}
  grpo:
    {num_samples: 8, advantage: grpo, policy_loss: clipped, loss_average: token, eps_clip: 0.2, eps_clip_high: null,
     kl_coef: 0.001, kl_form: low_var_kl, entropy_coef: 0, dual_clip: null, ref_sync_steps: null, ref_sync_alpha: 1}
  trpa: {num_samples: 16, beta: 0.1, anisotropy: 2.5, tr_kl_coef: 0.001, levels: auto}
  agent:
    {sft_epochs: 3, sft_lr: null, sft_batch_size: 48, sft_lr_schedule: cosine, sft_warmup_ratio: 0.03,
     sft_eval_epochs: null, rounds: 4, explore_trajectories: null, num_samples: 5, pairs: all, winner: either,
     traj_threshold: 0.01, step_threshold: 0.01, length_rule: false, ipr_loss: code, batch_size: 48, sft_coef: 1,
     sft_reduction: sum, worked_example: null, skip_held_out: false, eval_tasks: null}
  eval: {num_samples: 1, split: test, embedding_model: null}
  generate: {num_samples: 1, prompt: "", chat: false}
  data: {eval_data: [], kind: auto, show: 3, json: false}
  export: {output: required, best: false, role: null}
  report: {output: null}

# The choices of a flag, in every command that has it.
choices:
  strategy: [auto, naive, ddp, colossalai_gemini, colossalai_zero2, fsdp]
  precision: [auto, fp32, bf16, fp16]
  export_dtype: [fp32, bf16, fp16]
  offload_parts: [optimizer, parameters, frozen]
  lr_schedule: &schedules [constant, linear, cosine, exponential, noam]
  critic_lr_schedule: *schedules
  sft_lr_schedule: *schedules
  lora_train_bias: [none, all, lora_only]
  quantize: [nf4]
  loss: [sigmoid, hinge, ipo]
  sft_reduction: [mean, sum]
  divergence: [forward_kl, reverse_kl, jsd]
  kl_form: [low_var_kl, kl, abs, mse]
  loss_average: [token, response, constant]
  levels: [auto, rule, order]
  on_reward_error: [stop, skip]
  ipr_loss: [code, paper]
  pairs: [all, outcome]
  winner: [either, expert]
  split: [train, validation, test]
  kind: [auto, supervised, pairs, unpaired, prompts]

# The default of --lr. Under LoRA it is ten times as high.
learning_rates: {sft: 2.0e-5, rm: 2.0e-5, dpo: 5.0e-6, kto: 5.0e-6, ppo: 2.0e-5, grpo: 1.0e-5, trpa: 1.0e-5, distill: 2.0e-5}

# The files that runs write, each with the names in it. `{a,b}` stands for each of a and b.
# test_interface.py makes these runs with the options that add metrics; `episodes` is GRPO in an environment.
files:
  sft rm dpo kto ppo grpo trpa distill:
    config.yaml: []
    run.json: []
    tensorboard: []
    model/README.md: []
    model/config.json: []
    checkpoints/step-1/manifest.json: [format]
    metrics.jsonl: [step, loss, grad_norm, lr, tokens, skipped_updates, step_seconds, eval_seconds]
    evaluations.jsonl: [step, eval_seconds]
  sft rm dpo:
    metrics.jsonl: [epoch, eval_loss]
  sft:
    report.html: []
    adapter/adapter_config.json: []
    adapter/base_model.json: []
    metrics.jsonl: [loss_scale, router_aux_loss]
  rm:
    model/config.json: [score_statistics]
    metrics.jsonl: ["{,eval_}{ranking_loss,center_loss,accuracy,margin,chosen_reward,rejected_reward}"]
  dpo:
    metrics.jsonl: ["{,eval_}{dpo_loss,sft_loss,accuracy,margin,chosen_reward,rejected_reward}"]
  kto:
    metrics.jsonl: ["{,eval_}{kto_loss,kl,chosen_reward,rejected_reward}"]
  distill:
    metrics.jsonl: [divergence, response_length, truncated_share]
  ppo grpo trpa:
    metrics.jsonl:
      - "{,eval_}{reward,reward/gsm8k,accuracy,kl,entropy,response_length,truncated_share}"
      - "{,eval_}{left_out,reward_failures,retried_rewards,checker_timeouts}"
      - eval_source/gsm8k/{reward,accuracy}
      - "{sampling,reward,scoring,learning}_seconds"
      - ratio
      - equal_groups_share
    rollouts.jsonl: [step, prompt, response, reward, finished]
    samples.jsonl: [step, prompt, response, reward, finished, kl, level, rewards, data_source]
  ppo:
    metrics.jsonl: [policy_loss, ptx_loss, value_loss, clipped_share, kl_coef, critic_grad_norm, critic_lr,
      explained_variance]
  grpo:
    metrics.jsonl: [policy_loss, kl_loss, entropy_loss, clipped_share]
  trpa:
    metrics.jsonl: [trpa_loss, tr_kl_loss, pairs]
  episodes:
    metrics.jsonl: ["{,eval_}{turns,invalid_actions,tool_errors,cut_turns}", "{,eval_}ending/{done,turns,context,error}"]
    samples.jsonl: [task]
  agent:
    config.yaml: []
    run.json: []
    model/config.json: []
    stages.jsonl: [stage, seconds]
    metrics.jsonl: [round, dpo_loss, outcome_dpo_loss, step_dpo_loss]
    experts.json: [id, conversations]
    round-1/explored.json: [expert, step, reward, ending, invalid, error, start]
    round-1/step_rewards.json: [id, actions, outcomes, endings, step_reward]
    round-1/pairs.json: [id, prompt, chosen, rejected, step, winner]
    round-1/training/model: []
    round-1/trained.json: []
    round-1/{validation,test}.{json,txt}: []
    results.json:
      - "{best_round,expert_trajectories,expert_reward,validation_tasks,test_tasks}"
      - "{,rounds.}test_{reward,standard_error,gain,gain_standard_error}"
      - rounds.validation_{reward,standard_error}
      - rounds.{validation,test}_{turns,invalid_actions,endings,left_out}
      - rounds.{round,explored,rollouts,explored_endings,rollout_endings}
      - rounds.{outcome_pairs,step_pairs,agent_wins,trained_pairs,steps,model_round}

# The names in what `coach eval` prints and these functions return.
measurements:
  evaluate_loss: [loss, loss_interval, tokens, rows]
  evaluate_pairs: [accuracy, accuracy_interval, margin, margin_interval, rows]
  evaluate_reward: [reward, reward_interval, response_length, truncated_share, left_out, reward_failures,
    retried_rewards, checker_timeouts, rows]
  evaluate_similarity: [similarity, similarity_interval, truncated_share, rows]
  evaluate_episodes: [reward, reward_standard_error, reward_interval, turns, invalid_actions, tool_errors, cut_turns,
    retried_rewards, checker_timeouts, endings, tasks, episodes, left_out]
