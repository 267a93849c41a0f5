# Generated from the settings by `python -m tests.jobs.keywords`.

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from torch.nn import Module
from transformers import PreTrainedTokenizerBase

from coach.algorithms import Algorithm
from coach.callbacks import Callback
from coach.data.inputs import Data
from coach.errors import CoachError, exit_on_error
from coach.jobs.api import Run
from coach.sampling import Sampler

__all__ = ["CoachError", "Run", "exit_on_error", "train"]

_Path: TypeAlias = str | PathLike[str]
_Code: TypeAlias = str | Callable[..., Any]

class _Common(TypedDict, total=False):
    tokenizer: PreTrainedTokenizerBase | _Path | None
    callbacks: Callback | Sequence[Callback]
    sampler: Sampler | Literal["coach", "vllm"] | None
    dry_run: bool
    dry_run_ranks: int | None
    dry_run_gpu_gib: float | None
    check_memory: bool
    callback: str | Sequence[str]
    callback_args: dict[str, dict[str, Any]]
    strategy: Literal["auto", "naive", "ddp", "colossalai_gemini", "colossalai_zero2", "fsdp"]
    context_parallel: int
    tensor_parallel: int
    pipeline_parallel: int
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    seed: int
    initial_scale: float | None
    timeout: float
    deterministic: bool
    tf32: bool
    compile: Literal["auto"] | bool
    offload: bool
    offload_parts: Literal["optimizer", "parameters", "frozen"] | Sequence[Literal["optimizer", "parameters", "frozen"]]
    lr: float | None
    adam_beta1: float
    adam_beta2: float
    adam_eps: float
    weight_decay: float
    export_dtype: Literal["fp32", "bf16", "fp16"]
    adapter_only: bool
    max_length: int | None
    max_prompt_length: int | None
    chat_template: _Path | None
    chat_template_kwargs: dict[str, Any]
    system_prompt: str | None
    encoding: str
    columns: dict[str, str]
    prompt_file: _Path | None
    max_rows: int | None
    eval_ratio: float | None
    output: _Path | None
    batch_size: int
    max_steps: int | None
    epochs: float | None
    streaming: bool
    shuffle_buffer: int
    micro_batch_tokens: int | None
    max_grad_norm: float
    lr_schedule: Literal["constant", "linear", "cosine", "exponential", "noam"]
    warmup_steps: int
    warmup_ratio: float
    min_lr_ratio: float
    eval_steps: int | None
    save_steps: int
    save_minutes: float
    keep_checkpoints: int
    accept_changes: bool
    progress: bool
    report: bool
    revision: str | None
    base: _Path | None
    trust_remote_code: bool
    lora_rank: int
    lora_alpha: float | None
    lora_targets: str | Sequence[str]
    lora_train_modules: str | Sequence[str]
    lora_train_bias: Literal["none", "all", "lora_only"]
    lora_train_tokens: list[int] | None
    quantize: Literal["nf4"] | None
    router_aux_loss_coef: float | None
    pretrain: _Path | Module
    from_scratch: bool
    gradient_checkpointing: bool | None
    data: Data | None
    eval_data: Data | None
    resume_from: _Path | None
    push_to_hub: str | None
    hub_public: bool

class _Online(_Common, total=False):
    stall_timeout: float | None
    reward_timeout: float | None
    reward_retries: int
    on_reward_error: Literal["stop", "skip"]
    normalize_reward: bool
    max_new_tokens: int | None
    num_samples: int
    do_sample: bool
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    stop_token_ids: int | Sequence[int]
    stop_strings: str | Sequence[str]
    cache_tokens: int | None
    sampler_url: str | Sequence[str]
    sampler_dir: str | None
    sampler_timeout: float
    sampler_tensor_parallel: int
    sampler_args: dict[str, Any]
    max_turns: int | None
    invalid_penalty: float
    limit_penalty: float
    error_penalty: float | None
    parallel_episodes: int
    env_threads: int
    env_timeout: float
    mini_batch_size: int
    ppo_epochs: int
    unfinished_penalty: float
    max_staleness: int
    importance_sampling_cap: float
    eval_samples: int
    eval_greedy: bool
    log_rollouts: int
    env: _Code | None
    env_args: dict[str, Any]
    reward: _Code | _Path | Sequence[_Code | _Path] | None
    reward_weights: float | Sequence[float]
    reward_label: str | None
    sampler_ranks: int

class _SFT(_Common, total=False):
    action_weight: float

class _RewardModeling(_Common, total=False):
    center_coef: float

class _DPO(_Common, total=False):
    beta: float
    loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"]
    simpo_beta: float
    simpo_gamma: float
    label_smoothing: float
    sft_coef: float
    sft_reduction: Literal["mean", "sum"]
    cache_reference: bool
    reference: _Path | Module | None

class _KTO(_Common, total=False):
    beta: float
    desirable_weight: float
    undesirable_weight: float
    reference: _Path | Module | None

class _PPO(_Online, total=False):
    kl_coef: float
    kl_target: float | None
    kl_horizon: int
    eps_clip: float
    value_clip: float
    score_clip: float
    gamma: float
    gae_lambda: float
    whiten_advantages: bool
    ptx_coef: float
    critic_lr_schedule: Literal["constant", "linear", "cosine", "exponential", "noam"] | None
    critic_warmup_steps: int | None
    critic_warmup_ratio: float | None
    critic_only_steps: int
    critic: _Path | Module | None
    critic_lr: float | None
    critic_weight_decay: float | None
    critic_gradient_checkpointing: bool | None
    reference: _Path | Module | None
    ptx_data: Data | None

class _GRPO(_Online, total=False):
    leave_out_truncated: bool
    replace_equal_groups: bool
    replace_rounds: int
    advantage: _Code
    policy_loss: _Code
    loss_average: Literal["token", "response", "constant"]
    eps_clip: float
    eps_clip_high: float | None
    dual_clip: float | None
    kl_coef: float
    kl_form: Literal["low_var_kl", "kl", "abs", "mse"]
    ref_sync_steps: int | None
    ref_sync_alpha: float
    entropy_coef: float
    reference: _Path | Module | None

class _TRPA(_Online, total=False):
    leave_out_truncated: bool
    replace_equal_groups: bool
    replace_rounds: int
    beta: float
    anisotropy: float
    tr_kl_coef: float
    levels: Literal["auto", "rule", "order"]
    reference: _Path | Module | None

class _OnlineDPO(_Online, total=False):
    leave_out_truncated: bool
    replace_equal_groups: bool
    replace_rounds: int
    beta: float
    reference: _Path | Module | None

class _RejectionSampling(_Online, total=False):
    leave_out_truncated: bool
    replace_equal_groups: bool
    replace_rounds: int
    min_reward: float | None

class _Distill(_Common, total=False):
    max_new_tokens: int | None
    num_samples: int
    do_sample: bool
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    stop_token_ids: int | Sequence[int]
    stop_strings: str | Sequence[str]
    cache_tokens: int | None
    sampler_url: str | Sequence[str]
    sampler_dir: str | None
    sampler_timeout: float
    sampler_tensor_parallel: int
    sampler_args: dict[str, Any]
    on_policy: bool | None
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] | None
    beta: float
    teacher: _Path | Module | None

class _Any(
    _SFT, _RewardModeling, _DPO, _KTO, _PPO, _GRPO, _TRPA, _OnlineDPO, _RejectionSampling, _Distill, total=False
): ...

@overload
def train(algorithm: Literal["sft"], /, **keywords: Unpack[_SFT]) -> Run: ...
@overload
def train(algorithm: Literal["rm"], /, **keywords: Unpack[_RewardModeling]) -> Run: ...
@overload
def train(algorithm: Literal["dpo"], /, **keywords: Unpack[_DPO]) -> Run: ...
@overload
def train(algorithm: Literal["kto"], /, **keywords: Unpack[_KTO]) -> Run: ...
@overload
def train(algorithm: Literal["ppo"], /, **keywords: Unpack[_PPO]) -> Run: ...
@overload
def train(algorithm: Literal["grpo"], /, **keywords: Unpack[_GRPO]) -> Run: ...
@overload
def train(algorithm: Literal["trpa"], /, **keywords: Unpack[_TRPA]) -> Run: ...
@overload
def train(algorithm: Literal["online_dpo"], /, **keywords: Unpack[_OnlineDPO]) -> Run: ...
@overload
def train(algorithm: Literal["rejection_sampling"], /, **keywords: Unpack[_RejectionSampling]) -> Run: ...
@overload
def train(algorithm: Literal["distill"], /, **keywords: Unpack[_Distill]) -> Run: ...
@overload
def train(algorithm: str, /, **keywords: Unpack[_Any]) -> Run: ...
@overload
def train(algorithm: type[Algorithm[Any]], /, **keywords: Any) -> Run: ...
