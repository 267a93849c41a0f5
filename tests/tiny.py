"""Tiny models and a tokenizer, made on the spot."""

from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCAB = 300
EOS = 0
FAMILIES = ["gpt2", "bloom", "opt", "roberta", "llama"]
RECENT = ["qwen3", "gemma3_text", "gemma3", "qwen3_moe", "qwen3_next", "qwen3_5"]

_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.1}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = {
    "gemma3": {"vision_config": _TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    "mistral3": {"vision_config": _TOWER | {"image_size": 28, "patch_size": 14, "head_dim": 8}},
    "qwen3_5": {"vision_config": _TOWER | {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 4}},
}
_OWN = {
    "gpt2": {},
    "bloom": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 24, "init_std": 0.1},
    "roberta": {"intermediate_size": 48, "is_decoder": True, "pad_token_id": 1},
    "mistral": _LLAMA | {"sliding_window": 4},
    "gemma2": _LLAMA | {"sliding_window": 4, "final_logit_softcapping": 1.5, "attn_logit_softcapping": 1.0},
    "granite": _LLAMA | {"logits_scaling": 4.0},
    "cohere": _LLAMA | {"logit_scale": 0.3},
    "gemma3_text": _LLAMA | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": _LLAMA | _EXPERTS,
    "qwen3_next": _LLAMA | _EXPERTS | _HYBRID | {"shared_expert_intermediate_size": 16},
    "gpt_oss": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "falcon": {},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
    "qwen2_moe": _LLAMA | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "olmoe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": _LLAMA | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mamba": {"state_size": 4},
    "qwen3_5_text": _LLAMA | _HYBRID,
}


def tiny_config(family, **changes):
    """Two layers, with the family's default dropout left on and weights large enough for positions to matter."""
    if family in _VISION:
        text = tiny_config("mistral" if family == "mistral3" else f"{family}_text", **changes).to_dict()
        return AutoConfig.for_model(family, text_config=text, initializer_range=0.1, **deepcopy(_VISION[family]))
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
    tokens = {"vocab_size": VOCAB, "bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": None}
    return AutoConfig.for_model(
        family, **sizes | tokens | {"initializer_range": 0.1} | _OWN.get(family, _LLAMA) | changes
    )


def tiny_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    return auto_class(family).from_config(tiny_config(family, **changes)).eval()


def auto_class(family):
    """What opens a model of `family` in plain transformers."""
    return AutoModelForImageTextToText if family in _VISION else AutoModelForCausalLM


def tiny_tokenizer():
    """Byte-level BPE with an EOS, and with no BOS, pad token or chat template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<eos>", "<unused>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the film was good and the story was bad but the answer is that this user and assistant like each other"
    tokenizer.train_from_iterator([text], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def tiny_folder(path, family="gpt2", seed=0, **changes):
    """A model and its tokenizer on disk, as `--pretrain` takes them."""
    tiny_model(family, seed, **changes).save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return str(path)
