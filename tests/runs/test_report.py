import json
import shutil
from unittest import mock

import pytest
from bs4 import BeautifulSoup

from coach import CoachError
from coach.cli.main import main
from coach.runs import files, write_report
from coach.runs.report import page
from tests import toy
from tests.agents import lock
from tests.runs.browser import opened
from tests.runs.test_format1 import FIXTURE

MARKUP = ["<script>alert(1)</script>", "</script><img src=x onerror=alert(2)>", "<!-- <script> & caf\u00e9"]


def train(kind, output, fit_options=None, **settings):
    toy.toy_run(kind, toy.strategy_named("naive"), output=str(output), **{"report": True} | settings)[1](
        **fit_options or {}
    )
    return output


def parsed(path):
    return BeautifulSoup(path.read_bytes(), "html.parser")


def figure(document, title):
    return document.find("figcaption", string=title).parent


def traces(document, title):
    return json.loads(figure(document, title).script.string)


def rows(document, selector):
    return [[cell.get_text(" ", strip=True) for cell in row(["th", "td"])] for row in document.select(f"{selector} tr")]


@pytest.fixture(scope="module")
def ppo(tmp_path_factory, tokenizer):
    settings = {"max_steps": 3, "eval_steps": 1, "tokenizer": tokenizer}
    return train("ppo", tmp_path_factory.mktemp("runs") / "ppo", {"eval_data": MARKUP}, **settings)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    lock.run(lock.base_model(tmp_path_factory.mktemp("base")), folder := tmp_path_factory.mktemp("agent"), rounds=1)
    return folder


@pytest.fixture
def stopped(tmp_path):
    return shutil.copytree(FIXTURE / "run", tmp_path / "stopped")


def test_in_a_browser_the_charts_draw_and_markup_stays_text(ppo, agent, tmp_path):
    other = shutil.copytree(ppo, tmp_path / "<b>other")
    files.append_rows(other / files.METRICS, [{"step": 4, MARKUP[1]: 1.0}])
    report = write_report([ppo, other, agent], tmp_path / "all.html")
    script = """
        document.querySelector("#curves details").open = true;
        const search = document.querySelector("#trajectories input");
        search.value = "ABB";
        search.dispatchEvent(new Event("input"))
    """
    document, console = opened(report, script)
    assert console == []
    figures = document("figure")
    assert len(figures) > 20
    for one in figures:
        assert len(one.select("svg .scatterlayer .trace")) == len(json.loads(one.script.string)) > 0
    lines = figure(document, "reward").select("path.js-line")
    assert [line["d"].count("L") > 0 for line in lines] == [True] * 4, "training and evaluation of two runs"
    assert figure(document, MARKUP[1])
    assert [row[0] for row in rows(document, "#samples")[1:4]] == MARKUP
    assert not document("img")
    assert [task.b.string for task in document.select(".task:not([hidden])")] == ["19"]


def test_a_run_ends_with_its_curves_samples_time_and_settings(ppo):
    document = parsed(ppo / "report.html")
    steps, evaluations, samples = (list(files.read_rows(ppo / name)) for name in files.LOGS[:3])
    training, evaluation = traces(document, "reward")
    assert (training["x"], evaluation["x"]) == ([1, 2, 3], [0, 1, 2, 3])
    assert training["y"] == pytest.approx([row["reward"] for row in steps], rel=1e-5)
    assert evaluation["y"] == pytest.approx([row["eval_reward"] for row in evaluations], rel=1e-5)
    cells = document.select("#samples tr")[1].select(".response")
    for cell, sample in zip(cells, (samples[0], samples[-3]), strict=True):
        assert float(cell.span.string) == pytest.approx(sample["reward"], abs=1e-3)
        assert cell.p.get_text().split() == sample["response"].split()
    phases = {row[0]: row[2] for row in rows(document, "#time")[1:]}
    assert list(phases) == ["sampling", "reward", "scoring", "learning", "the rest of a step", "evaluation"]
    assert phases["learning"] == page._duration(sum(row["learning_seconds"] for row in steps))
    settings = {one.dt.string: one.dd.string for one in document.select("#settings dl div")}
    assert (settings["mini_batch_size"], settings["lr"], settings["critic_lr"]) == ("3", "0.001", "0.001")
    assert document.select_one("h1 .score").string == "finished"


def test_a_pipeline_ends_with_its_rounds_and_trajectories(agent):
    document, results = parsed(agent / "report.html"), lock.read(agent / "results.json")["rounds"]
    assert traces(document, "test reward")[0]["y"] == [row["test_reward"] for row in results]
    assert traces(document, "loss")[0]["x"] == [*range(1, 9), None, 9, 10]
    tasks = document.select(".task")
    assert len(tasks) == 8
    for number, shown in enumerate(tasks[3].select(".episodes > div")):
        played = lock.read(agent / f"round-{number}/test.json")[3]
        assert [turn.get_text() for turn in shown("p")] == [t["value"] for t in played["conversations"][3:]]
    assert number == 1
    phases = [row[0] for row in rows(document, "#time")[1:]]
    assert phases == ["playing the expert", "training", "evaluation", "exploring", "step rewards", "pairing"]
    assert list(agent.rglob("*.html")) == [agent / "report.html"]


def test_a_run_that_a_callback_stopped_says_so_until_it_goes_on(tmp_path):
    def state():
        return parsed(write_report(tmp_path)).header.get_text(" ", strip=True)

    train("sft", tmp_path, max_steps=3, report=False, callbacks=[toy.StopAt(1)])
    assert "stopped early SFTTrainer · naive · fp32 · step 1 of 3" in state()
    with mock.patch.object(toy.trainers.SFTTrainer, "finish", side_effect=KeyError), pytest.raises(KeyError):
        train("sft", tmp_path, max_steps=3)
    assert " unfinished SFTTrainer" in state()


def test_a_pipeline_that_is_still_in_sft(agent, tmp_path):
    later = shutil.ignore_patterns("round-1", "results.json", "test.json", "model", "stages.jsonl")
    document = parsed(write_report(shutil.copytree(agent, tmp_path / "early", ignore=later)))
    assert document.select_one("h1 .score").string == "unfinished"
    assert traces(document, "loss")[0]["x"] == list(range(1, 9))


def test_a_stopped_run_of_format_1_with_half_a_line(stopped):
    with (stopped / files.METRICS).open("a") as file:
        file.write('{"step": 3, "loss": null}\n{"step": 4, "lo')
    main(["report", str(stopped)])
    document = parsed(stopped / "report.html")
    assert traces(document, "reward")[0]["y"] == [0.458333, 0.416667]
    assert "unfinished PPOTrainer · colossalai_zero2 · fp32 · step 3 of 4" in document.header.get_text(" ", strip=True)
    (stopped / files.METRICS).unlink()
    assert "No step is logged yet" in write_report(stopped).read_text("utf-8")


def test_several_runs_show_the_settings_that_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lr in (("a/run", 1e-3), ("b/run", 2e-3)):
        train("sft", tmp_path / name, max_steps=2, lr=lr, report=False)
    main(["report", "a/run", "b/run/"])
    assert list(tmp_path.rglob("*.html")) == [tmp_path / "report.html"]
    document = parsed(tmp_path / "report.html")
    assert rows(document, "#differences") == [["", "a/run", "b/run"], ["lr", "0.001", "0.002"]]
    assert [(trace["name"], trace["y"][0]) for trace in traces(document, "lr")] == [
        ("a/run, training", 1e-3),
        ("b/run, training", 2e-3),
    ]


def test_a_long_curve_shows_means(stopped, monkeypatch):
    monkeypatch.setattr(page, "MAX_POINTS", 3)
    (stopped / files.METRICS).unlink()
    files.append_rows(stopped / files.METRICS, [{"step": step, "loss": step * 10} for step in range(1, 8)])
    (trace,) = traces(parsed(write_report(stopped)), "loss")
    assert (trace["x"], trace["y"]) == ([3, 6, 7], [20, 50, 70])


@pytest.mark.parametrize(
    ("trainer", "metrics", "headlines"),
    [
        ("KTOTrainer", ["kto_loss", "kl", "chosen_reward"], ["eval_kto_loss"]),
        ("DistillTrainer", ["loss", "divergence", "response_length"], ["eval_loss"]),
        ("AUsersAlgorithm", ["nll", "odds/ratio"], []),
    ],
)
def test_every_number_of_an_unknown_trainer_gets_a_chart(stopped, trainer, metrics, headlines):
    record = lock.read(stopped / "run.json")
    record["identity"]["trainer"] = trainer
    (stopped / "run.json").write_text(json.dumps(record))
    (stopped / files.METRICS).unlink()
    for step in (1, 2):
        logged = {name: 10 * number + step for number, name in enumerate(metrics)}
        files.append_rows(stopped / files.METRICS, [{"step": step, "note": "no number", **logged}])
        evaluated = {f"eval_{metrics[0]}": -step, "eval_only": step, "unprefixed": 3 * step}
        files.append_rows(stopped / files.EVALUATIONS, [{"step": step, **evaluated}])
    document = parsed(write_report(stopped))
    curves = {title.string: [line["y"] for line in traces(document, title.string)] for title in document("figcaption")}
    expected = {name: [[10 * number + 1, 10 * number + 2]] for number, name in enumerate(metrics)}
    expected[metrics[0]].append([-1, -2])
    assert curves == expected | {"only": [[1, 2]], "unprefixed": [[3, 6]]}
    assert trainer in document.header.get_text()
    assert [note.string for note in document.select(".headline > .note")] == headlines
    assert not any("loss" in title.string for title in document.select("details figcaption"))


def test_mistakes_are_named_and_lose_nothing(stopped, tmp_path):
    with pytest.raises(CoachError, match=r"is not a run .*such as .*stopped"):
        write_report(tmp_path)
    with pytest.raises(CoachError, match=r"nowhere is not a run"):
        write_report(tmp_path / "nowhere")
    for taken in (stopped / "config.yaml", stopped):
        with pytest.raises(CoachError, match="exists and is not a report"):
            write_report(stopped, taken)
    assert (stopped / "config.yaml").read_bytes() == (FIXTURE / "run/config.yaml").read_bytes()
    (stopped / files.METRICS).write_text('{"step": 1}\nbroken\n')
    with pytest.raises(CoachError, match=r"metrics.jsonl, line 2: it is damaged"):
        write_report(stopped)


def test_a_report_that_fails_costs_no_model(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(page, "_template", lambda: 1 / 0)
    train("sft", tmp_path, max_steps=1)
    assert "the run is saved, but its report is not: division by zero" in caplog.text
    assert (tmp_path / "model/model.safetensors").exists()
    assert lock.read(tmp_path / "run.json")["finished_at"] == 1


def test_a_few_of_each_steps_rollouts_are_logged_and_shown(tmp_path, tokenizer):
    recorder = toy.Recorder()
    run = train("grpo", tmp_path / "run", max_steps=10, tokenizer=tokenizer, callbacks=[recorder], mini_batch_size=12)
    logged = toy.logged(run, files.ROLLOUTS)
    assert [row["step"] for row in logged] == [step for step in range(1, 11) for _ in range(4)]
    first = recorder.experiences[0].reward[:3].tolist()
    assert [row["reward"] for row in logged[:2]] == pytest.approx([max(first), min(first)])
    shown = rows(parsed(run / "report.html"), "#rollouts")[1:]
    assert [row[0].split()[1] for row in shown[::2]] == ["1", "2", "3", "4", "6", "7", "8", "10"]
    assert {len(row) for row in shown} == {3}
    assert not (train("grpo", tmp_path / "quiet", max_steps=1, log_rollouts=0) / files.ROLLOUTS).exists()


def test_runs_are_ranked_by_their_best_evaluation_with_digits_that_tell_them_apart(ppo, tmp_path):
    for name, rewards in {"b": [0.1, 0.70001, 0.2], "a": [0.1, 0.3, 0.70004], "c": [0.1, 0.70001, 0.5]}.items():
        (log := shutil.copytree(ppo, tmp_path / name) / files.EVALUATIONS).unlink()
        files.append_rows(log, [{"step": step, "eval_reward": reward} for step, reward in enumerate(rewards)])
    offline = train("sft", tmp_path / "sft", max_steps=1)
    assert rows(
        parsed(write_report([*(tmp_path / name for name in "bac"), offline], tmp_path / "all.html")), "#ranking"
    ) == [
        ["rank", "run", "best eval_reward", "step"],
        ["1", "a", "0.70004", "2"],
        ["2", "b", "0.70001", "1"],
        ["2", "c", "0.70001", "1"],
    ]
