"""What a typed value means, in a flag and in a config."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from coach import CoachError
from coach.cli.flags import parse_settings
from coach.cli.main import settings_of
from coach.config.parsing import dump_document

NEEDED = ["--pretrain", "a", "--env", "e.py:E", "--callback", "EarlyStopping"]
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


def parsed(*flags):
    return parse_settings(settings_of("grpo")[0], [*NEEDED, *map(str, flags)], prog="coach grpo", description="")


@pytest.fixture
def config(tmp_path):
    def write(text, name="c.yaml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return f"--config={tmp_path / name}"

    return write


def refusal(*flags):
    with pytest.raises(CoachError) as refused:
        parsed(*flags)
    message = str(refused.value)
    assert "\n" not in message
    assert len(message) < 400
    return message


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("max_length", "0200", 200),
        ("max_length", "1_000", 1000),
        ("max_length", "1e3", 1000),
        ("kl_coef", "1e-5", 1e-5),
        ("kl_coef", "010", 10.0),
        ("tf32", "no", False),
        ("tf32", "True", True),
        *(("system_prompt", text, text) for text in ("no", "0200", "1:30", "1.10", "2024-01-01", "1e-5", "true")),
        *(("stop_strings", text, [text]) for text in ("no", "007")),
    ],
)
def test_a_value_is_read_by_the_type_of_its_setting(name, typed, value, config):
    for flag in (f"--{name}={typed}", config(f"{name}: {typed}")):
        assert repr(getattr(parsed(flag), name)) == repr(value)


@pytest.mark.parametrize("typed", ["1:30", "1.5", "1,000", "2024-01-01", "no", "1e-400", "9" * 5000])
def test_what_is_no_whole_number_is_refused(typed, config):
    for flag in (f"--max_length={typed}", config(f"max_length: {typed}")):
        assert refusal(flag) == f"max_length takes a whole number, not {typed[:40]!r}"


def ways(typed, config):
    yield f"--env_args.a.b={typed}"
    yield f"--env_args={{a: {{b: {typed}}}}}"
    yield config(f"env_args:\n  a:\n    b: {typed}")


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("1_000", 1000),
        ("1e-5", 1e-5),
        ("-3", -3),
        ("false", False),
        ("null", None),
        ("[1, x]", [1, "x"]),
        ("{0: 'no'}", {0: "no"}),
        *((text, text) for text in ("1:30", "2024-01-01", "089", "12e999", "${A_KEY}", "pg://u:${PW}@db/x", "nan")),
        *((f"'{text}'", text) for text in ("0200", "no", "1e-5", "true", "[1]", "null")),
    ],
)
def test_an_argument_has_no_type_and_its_text_stays_text_also_through_a_runs_config(typed, value, config):
    for flag in ways(typed, config):
        assert repr((settings := parsed(flag)).env_args) == repr({"a": {"b": value}})
    assert parsed(config(dump_document(asdict(settings)))) == settings
    assert yaml.safe_load(dump_document(settings.env_args)) == settings.env_args


@pytest.mark.parametrize("typed", ["0200", "0x1F", "no", "Off"])
def test_an_argument_that_may_mean_two_things_is_refused(typed, config):
    assert all(refusal(flag).startswith("env_args.a may be a ") for flag in ways(typed, config))


def test_a_mapping_replaces_the_configs_and_an_entry_joins_it(config):
    stored = config("env_args: &shared {a: 1, n: {x: 1}}\nchat_template_kwargs: {<<: *shared, a: 2}")
    assert parsed(stored).chat_template_kwargs == {"a": 2, "n": {"x": 1}}
    assert parsed(stored, "--env_args", "{b: 2}", "--env_args", "{c: 3}").env_args == {"b": 2, "c": 3}
    entries = ["--env_args.n.y", "-1e-3", "--env_args.b", "# a: text"]
    assert parsed(*entries, stored).env_args == {"a": 1, "n": {"x": 1, "y": -1e-3}, "b": "# a: text"}


def test_some_settings_can_be_taken_from_another_commands_config(config):
    stored = config("max_turns: 3\nseed: 4\nsft_lr: 1")
    assert (parsed(f"{stored}:max_turns").max_turns, parsed(f"{stored}:max_turns").seed) == (3, 42)
    assert refusal(f"{stored}:max_turns,lr").endswith("c.yaml has no lr")


@pytest.mark.parametrize("command", ["sft", "grpo", "agent"])
def test_a_config_that_a_run_of_format_1_stored_still_opens(command):
    path = Path(__file__).with_name("format1") / f"{command}.yaml"
    stored = {name: value for name, value in yaml.safe_load(path.read_text()).items() if name != "versions"}
    found = asdict(parse_settings(settings_of(command)[0], [f"--config={path}"], prog="", description=""))
    assert {name: found[name] for name in stored} == stored


def test_a_key_twice_is_refused(config):
    assert refusal(config("seed: 1\nlr: 1\nseed: 2")).endswith("line 3, column 1: seed is given twice: keep one")
    for flag in (config('{"env_args": {"a": 1, "a": 2}}', "c.json"), "--env_args={b: {a: 1, 'a': 2}}"):
        assert refusal(flag).endswith("a is given twice: keep one")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 5000 + "]" * 5000, "nested more than 50 deep"),
        ("{a: " * 5000 + "}" * 5000, "nested more than 50 deep"),
        ('{"a": ' * 500 + "1" + "}" * 500, "nested more than 50 deep"),
        ("a: &a [*a]", "nested more than 50 deep"),
        (BOMB, "holds more than 4 MiB or 100,000 values"),
        (f"a: &a {'x' * 10**4}\nb: [{'*a, ' * 500}]", "holds more than 4 MiB"),
        ("a: " + "x" * 2**22, "holds more than 4 MiB"),
        (json.dumps([1] * 200_000), "or 100,000 values"),
    ],
    ids=range(8),
)
def test_input_past_a_limit_gets_one_line(text, message, config):
    assert all(message in refusal(flag) for flag in (config(text), f"--env_args={text}"))


def test_a_space_that_only_looks_like_one_is_named(config):
    for text in ("env_args:\n\ta: 1", "seed:\xa01\nlr: 1"):
        assert refusal(config(text)).endswith("It has a tab or a no-break space where YAML needs plain spaces")


def test_an_endless_config_and_an_endless_flag_get_one_line():
    assert "holds more than 4 MiB" in refusal("--config=/dev/zero")
    assert "nested more than 50 deep" in refusal(f"--env_args{'.a' * 5000}=1")


@pytest.mark.parametrize(
    "typed",
    [
        *("SECRET", "[SECRET]", "{key: SECRET", "{key:SECRET}", "{key=SECRET}", "{key: a,SECRET}", "{key: 'SECRET}"),
        *("{key: *SECRET}", "{key: &SECRET }", "{key: !SECRET }", "{key: !SECRET!a }", "{key: {{SECRET}}}"),
    ],
)
def test_an_argument_that_does_not_parse_is_not_shown(typed, config):
    for flag in (f"--env_args={typed}", config(f"env_args: {typed}"), f"--callback_args.EarlyStopping={typed}"):
        assert "SECRET" not in refusal(flag)


def test_nor_is_one_that_the_shell_split_or_that_stands_in_the_wrong_place(config):
    message = "a word after --env_args belongs to no flag. Put a value with spaces in quotes: see `coach grpo --help`"
    assert refusal("--env_args", "{key:", "SECRET}") == message
    for flag in ("--callback_args={EarlyStopping: SECRET}", "--env_arg=SECRET", "--config={env_args: SECRET}"):
        assert "SECRET" not in refusal(flag)
    assert "SECRET" not in refusal(config("seed: {key: SECRET}"))


def test_print_config_shows_the_names_of_arguments_and_a_hidden_one_is_never_used(config, capsys):
    with pytest.raises(SystemExit, match="0"):
        parsed("--env_args={a: SECRET, b: ${KEY}}", "--callback_args.EarlyStopping.patience=3", "--print_config")
    shown = yaml.safe_load(printed := capsys.readouterr().out)
    assert shown["env_args"] == {"a": "<private>", "b": "${KEY}"}
    assert shown["callback_args"] == {"EarlyStopping": {"patience": "<private>"}}
    assert re.match(r"\w+_args\.[\w.]+ is <private>, as --print_config shows it", refusal(config(printed)))
