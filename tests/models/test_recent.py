"""Recent architectures in one process, and checkpoints with a vision tower."""

import json
from copy import deepcopy

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from coach.models import Actor, RewardModel
from tests import toy
from tests.cli.test_offline import coach, jsonl
from tests.models.reference import distance, gradients, plain_log_probs, rows_of, some_groups
from tests.sampling.test_sampler import PROMPTS, generate, sample
from tests.tiny import RECENT, auto_class, tiny_folder, tiny_model
from tests.trainers.test_offline import ROWS

GROUPS = some_groups()
PROCESSOR = {"preprocessor_config.json": b'{"size":  28}\r\n', "chat_template.json": b'{"chat_template": "<image>"}'}


@pytest.mark.parametrize("family", RECENT)
def test_log_probabilities_and_gradients_equal_plain_transformers(family):
    plain = tiny_model(family)
    actor = Actor(deepcopy(plain), checkpoint=RECENT.index(family) % 2 == 0)
    found, expected = actor(GROUPS), plain_log_probs(plain, GROUPS)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    found.mean().backward()
    expected.mean().backward()
    theirs = {name: gradient for name, gradient in gradients(plain).items() if gradient is not None}
    assert distance(gradients(actor.model), theirs) < 1e-5
    torch.testing.assert_close(gradients(actor.model), theirs, atol=1e-5, rtol=0)
    assert actor.packs == (family not in ("qwen3_next", "qwen3_5"))


@pytest.mark.parametrize("family", RECENT)
def test_greedy_sampling_equals_generate(family):
    plain = tiny_model(family, initializer_range=0.3, tie_word_embeddings=False)
    stops = [0, generate(plain, PROMPTS[2])[3]]  # so that a row ends early
    expected = [generate(plain, prompt, eos_token_id=stops) for prompt in PROMPTS]
    assert len({token for ids in expected for token in ids}) > 4
    assert [response.ids for response in sample(Actor(plain), do_sample=False, stop_token_ids=stops)] == expected


def config_of(folder):
    """Loading writes the type of the weights into each part's config."""
    text = (folder / "config.json").read_text()
    return json.loads(text, object_hook=lambda part: {key: part[key] for key in part if key != "dtype"})


def vision_folder(path, family):
    tiny_folder(path, family)
    for name, content in PROCESSOR.items():
        (path / name).write_bytes(content)
    return path


@pytest.mark.parametrize(("family", "lora_rank"), [("gemma3", 0), ("gemma3", 2), ("qwen3_5", 0), ("qwen3_5", 2)])
def test_a_vision_tower_comes_out_as_it_went_in(tmp_path, family, lora_rank):
    base, run = vision_folder(tmp_path / "base", family), tmp_path / "run"
    data = jsonl(tmp_path / "rows.jsonl", ROWS)
    coach("sft", pretrain=base, data=data, output=run, max_steps=1, batch_size=2, lr=1e-2, lora_rank=lora_rank)
    exports = {run: tmp_path / "from-run"} | ({run / "adapter": tmp_path / "from-adapter"} if lora_rank else {})
    for source, output in exports.items():
        coach("export", pretrain=source, output=output)
    before, trained = load_file(base / "model.safetensors"), load_file(run / "model" / "model.safetensors")
    for folder in (run / "model", *exports.values()):
        after = load_file(folder / "model.safetensors")
        assert after.keys() == before.keys()
        torch.testing.assert_close(after, trained)
        changed = {name for name in before if not after[name].equal(before[name])}
        assert len(changed) >= 14
        assert all("language_model" in name or "lm_head" in name for name in changed)
        assert config_of(folder) == config_of(base)
        assert {name: (folder / name).read_bytes() for name in PROCESSOR} == PROCESSOR
    if lora_rank:
        adapted = PeftModel.from_pretrained(auto_class(family).from_pretrained(base), run / "adapter")
        merged = auto_class(family).from_pretrained(run / "model")
        torch.testing.assert_close(plain_log_probs(adapted, GROUPS[:1]), plain_log_probs(merged, GROUPS[:1]))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_moe"])
def test_a_reward_model_opens_as_its_familys_classifier(tmp_path, family):
    model = RewardModel.from_pretrained(tiny_folder(tmp_path / "base", family))
    toy.strategy_named("naive").save_model(model, tmp_path / "rm")
    plain = AutoModelForSequenceClassification.from_pretrained(tmp_path / "rm")
    torch.testing.assert_close(torch.cat([plain(input_ids=ids).logits[0] for ids, _ in rows_of(GROUPS)]), model(GROUPS))
