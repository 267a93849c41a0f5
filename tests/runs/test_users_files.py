"""What a user keeps beside a saved model, and docstrings that are part of a prompt."""

from coach.runs.fingerprints import code_fingerprint
from tests import toy


def test_save_model_keeps_a_users_weights_licence_and_edited_card(tmp_path):
    trainer, fit = toy.toy_run("sft", toy.strategy_named("naive"), max_steps=1)
    fit()
    trainer.save_model(tmp_path)
    own = {"model-q4.safetensors": "mine", "model.safetensors.old": "mine", "LICENSE": "mine"}
    own["README.md"] = (tmp_path / "README.md").read_text() + "\n## Uses\n"
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    trainer.save_model(tmp_path)
    assert {name: (tmp_path / name).read_text() for name in own} == own


def test_a_docstring_counts_in_a_file_that_reads_it(tmp_path):
    def fingerprint(words):
        (tmp_path / "reads.py").write_text(f"def prompt():\n    '{words}'\n    return prompt.__doc__\n")
        return code_fingerprint(f"{tmp_path / 'reads.py'}:prompt")

    assert fingerprint("Add.") == fingerprint("Add.") != fingerprint("Multiply.")
