import asyncio
from types import SimpleNamespace

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification

from coach import CoachError
from coach.models import Actor, RewardModel
from coach.rewards import Reward, load_reward
from coach.rewards.models import critic_source, label_index
from coach.strategies import NaiveStrategy
from tests import toy
from tests.tiny import tiny_config, tiny_folder, tiny_model, tiny_tokenizer

PROMPTS, COMPLETIONS = ["the film was", "the story"], [" good and that is that", " bad"]
SENTIMENT = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}


def classifier_folder(path, family, **changes):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny_config(family, **changes)).eval()
    tokenizer = tiny_tokenizer()
    if family == "roberta":
        tokenizer.pad_token = "<unused>"
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    texts = [prompt + completion for prompt, completion in zip(PROMPTS, COMPLETIONS, strict=True)]
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts]).detach()


@pytest.mark.parametrize(("family", "changes"), [("roberta", {"is_decoder": False}), ("gpt2", {})])
def test_a_classifier_scores_with_the_probability_of_its_label(tmp_path, family, changes):
    logits = classifier_folder(tmp_path, family, id2label={0: "BAD", 1: "SO-SO", 2: "GOOD"}, **changes)
    for label, column in ((None, 2), ("bad", 0), ("1", 1), (-1, 2)):
        scores = load_reward(tmp_path, label=label)(PROMPTS, COMPLETIONS)
        assert scores == pytest.approx(logits.softmax(1)[:, column].tolist(), abs=1e-6)
    with pytest.raises(CoachError, match="no label 'fine'; it has bad, so-so, good"):
        load_reward(tmp_path, label="fine")


@pytest.mark.parametrize(("family", "changes"), [("roberta", {"is_decoder": False}), ("llama", {})])
def test_a_model_with_one_output_scores_with_its_logit(tmp_path, family, changes):
    logits = classifier_folder(tmp_path, family, num_labels=1, **changes)
    reward = load_reward(str(tmp_path), strategy=NaiveStrategy(precision="fp32"))
    assert reward(PROMPTS, COMPLETIONS) == pytest.approx(logits[:, 0].tolist(), abs=1e-5)


def test_a_classifier_reads_the_end_of_a_long_sample_and_says_so(tmp_path, caplog):
    classifier_folder(tmp_path, "roberta", is_decoder=False, **SENTIMENT)
    one, other = load_reward(tmp_path)(["x", "y"], ["z" * 200] * 2)
    assert one == other
    assert "reads only the last 126 tokens" in caplog.text


def test_a_classifiers_score_does_not_depend_on_its_neighbours(tmp_path):
    classifier_folder(tmp_path, "roberta", is_decoder=False, initializer_range=0.5, **SENTIMENT)
    reward = load_reward(tmp_path)
    reward.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    reward.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<eos> $A", special_tokens=[("<eos>", 0)])
    prompts = ["the film", [{"role": "user", "content": "the story"}], "the answer"]
    alone = [reward([prompt], [" good"])[0] for prompt in prompts]
    assert reward(prompts, [" good"] * 3) == pytest.approx(alone, abs=1e-6)
    assert reward(prompts[1:], [" good"] * 2) == pytest.approx(alone[1:], abs=1e-6)
    assert reward(prompts[:1], [[{"role": "assistant", "content": " good"}]]) == alone[:1]
    with pytest.raises(CoachError, match="needs a tokenizer that decodes"):
        reward([[5]], [[6, 7]])


def test_a_label_that_no_classifier_would_use_is_refused(tmp_path):
    classifier_folder(tmp_path, "gpt2", **SENTIMENT)
    for spec in ("gsm8k", load_reward(tmp_path)):
        with pytest.raises(CoachError, match="reward_label has no effect"):
            load_reward(spec, label=0)


def test_a_subclass_of_reward_needs_no_name():
    class Length(Reward):
        def __call__(self, prompts, completions, **columns):
            return [len(completion) for completion in completions]

    sample = toy.experience_of([[5]], Length(), max_new_tokens=3).rollouts[0].sample
    assert sample.scores == {"reward": len(sample.response.ids)}


def test_a_folder_without_head_weights_is_refused(gpt2_folder):
    with pytest.raises(CoachError, match="has no head weights"):
        load_reward(gpt2_folder)


def test_a_reward_model_reads_ids_or_text_by_its_tokenizer_and_starts_the_critic(tmp_path, tokenizer):
    other = tiny_tokenizer()
    other.add_tokens(["zebra"])
    model = RewardModel(tiny_model("gpt2", vocab_size=301), torch.nn.Linear(32, 1, bias=False))
    for name, own in (("same", tokenizer), ("other", other)):
        NaiveStrategy().save_model(model, tmp_path / name, tokenizer=own)
    rewards = [load_reward(tmp_path / name) for name in ("other", "same")]
    names = [reward.source for reward in rewards]
    small, large = (tiny_folder(tmp_path / str(size), vocab_size=size) for size in (300, 320))
    assert critic_source(small, names) == str(tmp_path / "same")
    assert critic_source(small, names[:1]) == small
    assert critic_source(large, names) == large
    actor = Actor(tiny_model("gpt2"), lora_rank=1)
    experience = toy.experience_of(
        ["the film"], rewards, actor=actor, tokenizer=tokenizer, reward_weights=[1, 3], max_new_tokens=5
    )
    sample = experience.rollouts[0].sample
    on_text, on_ids = rewards[0](["the film"], [sample.text])[0], model(experience.groups).item()
    assert sample.scores == pytest.approx({"other": on_text, "same": on_ids})
    assert sample.score == pytest.approx(on_text + 3 * on_ids)


def test_a_reward_model_with_another_template_reads_its_own(tmp_path, tokenizer):
    theirs, prompt = tiny_tokenizer(), [{"role": "user", "content": "hi"}]
    theirs.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eos>{% endfor %}" + (
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    model = RewardModel(tiny_model("gpt2"), torch.nn.Linear(32, 1, bias=False))
    NaiveStrategy().save_model(model, tmp_path, tokenizer=theirs)
    reward, actor = load_reward(tmp_path), Actor(tiny_model("gpt2"), lora_rank=1)
    sample = toy.experience_of([prompt], reward, actor=actor, tokenizer=tokenizer, max_new_tokens=5).rollouts[0].sample
    assert sample.score == reward([prompt], [[{"role": "assistant", "content": sample.text}]])[0]


def test_functions_get_what_they_ask_for():
    async def slow(completions, answer):
        await asyncio.sleep(0)
        return torch.tensor([float(own == wanted) for own, wanted in zip(completions, answer, strict=True)])

    columns = {"answer": [" bad", " bad"], "unused": [1, 2]}
    assert load_reward(slow)(PROMPTS, COMPLETIONS, **columns) == [0, 1]
    assert load_reward(lambda unused, weight=None: unused)(PROMPTS, COMPLETIONS, **columns) == [1, 2]
    with pytest.raises(CoachError, match="needs target"):
        load_reward(lambda unused, target: [0, 0])(PROMPTS, COMPLETIONS, **columns)
    assert load_reward(lambda **all: [len(all)] * 2)(PROMPTS, COMPLETIONS, **columns) == [4, 4]


def test_a_function_in_a_file_can_import_its_neighbours(tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("BONUS = 2")
    (tmp_path / "r.py").write_text("from reward_neighbour import BONUS\ndef f(completions, **_):\n return [BONUS, 0]")
    assert load_reward(f"{tmp_path}/r.py:f")(PROMPTS, COMPLETIONS) == [2, 0]
    (tmp_path / "broken.py").write_text("import no_such_module")
    for spec, message in (
        ("r.py:g", "no function or class 'g'; it has f"),
        ("r.py", "as in file.py:name"),
        ("s.py:f", "there is no file"),
        ("broken.py:f", "failed as it was imported: ModuleNotFoundError"),
    ):
        with pytest.raises(CoachError, match=message):
            load_reward(f"{tmp_path}/{spec}")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1, float("nan")], "gave NaN to the completion ' bad' of the prompt 'the story'"),
        (lambda completions: [float("inf"), 1], "gave inf"),
        (lambda completions: ["1", 1], "gave '1'"),
        (lambda completions: [1], "returned 1 scores, not a list of 2"),
        (lambda completions: 1.0, "returned a float"),
        (lambda completions: [1 / 0], r"raised ZeroDivisionError: division by zero\n.*test_rewards.py"),
        (lambda completions, answer: [1, 1], "needs answer, but there is only prompts, completions"),
    ],
)
def test_a_bad_reward_is_named(function, message):
    with pytest.raises(CoachError, match=message):
        load_reward(function)(PROMPTS, COMPLETIONS)


def test_a_sample_too_long_for_a_reward_model_is_an_error(tmp_path, tokenizer):
    NaiveStrategy().save_model(RewardModel.from_pretrained(tiny_folder(tmp_path)), tmp_path / "rm", tokenizer=tokenizer)
    with pytest.raises(CoachError, match="reads 128 tokens, but a sample has 202"):
        load_reward(tmp_path / "rm")(["x"], ["z" * 200])


@pytest.mark.parametrize(
    ("labels", "good"),
    [
        ("neutral toxic", None),
        ("LABEL_0 LABEL_1", None),
        ("unsafe hate", None),
        ("helpful harmless", None),
        ("POSITIVE neutral NEGATIVE", 0),
        ("safe unsafe", 0),
        ("non-toxic toxic", 0),
        ("toxicity", 0),
    ],
)
def test_a_label_is_required_unless_one_is_plainly_good(labels, good):
    config = SimpleNamespace(id2label=dict(enumerate(labels.split())))
    if good is not None:
        assert label_index(config, "judge", None) == good
        return
    with pytest.raises(CoachError, match=f"has the labels {labels.lower().replace(' ', ', ')}: .* --reward_label"):
        label_index(config, "judge", None)


def test_a_reward_model_object_with_another_tokenizer_reads_the_text(tmp_path, tokenizer):
    other = tiny_tokenizer()
    other.add_tokens(["film"])
    model = RewardModel(tiny_model("gpt2", vocab_size=301), torch.nn.Linear(32, 1, bias=False))
    NaiveStrategy().save_model(model, tmp_path, tokenizer=other)
    rewards = [RewardModel.from_pretrained(tmp_path), load_reward(model, tokenizer=other)]
    actor = Actor(tiny_model("gpt2"), lora_rank=1)
    experience = toy.experience_of(["the film"], rewards, actor=actor, tokenizer=tokenizer, max_new_tokens=5)
    sample = experience.rollouts[0].sample
    (on_text,) = load_reward(tmp_path)(["the film"], [sample.text])
    assert list(sample.scores.values()) == pytest.approx([on_text] * 2)
    assert on_text != pytest.approx(model(experience.groups).item())


@pytest.mark.parametrize("pad_id", [None, 0])
def test_a_reward_model_from_elsewhere_reads_a_conversation_where_transformers_does(tmp_path, pad_id):
    classifier_folder(tmp_path, "llama", num_labels=1, pad_token_id=pad_id)
    tokenizer, prompt = tiny_tokenizer(), [{"role": "user", "content": "hi"}]
    turn = "{{ m.role }}:{{ m.content }}<eos>" + ("\n" if pad_id is None else "")
    tokenizer.chat_template = (
        "{% for m in messages %}" + turn + "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(tmp_path)
    actor = Actor(tiny_model("gpt2"), lora_rank=1)
    sample = (
        toy.experience_of([prompt], tmp_path, actor=actor, tokenizer=tokenizer, max_new_tokens=5).rollouts[0].sample
    )
    inputs = tokenizer.apply_chat_template(
        [*prompt, {"role": "assistant", "content": sample.text}], return_tensors="pt"
    )
    theirs = AutoModelForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits.item()
    assert sample.score == pytest.approx(theirs, abs=1e-5)
