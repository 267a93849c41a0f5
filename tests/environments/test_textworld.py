import importlib.util
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from coach import CoachError
from coach.environments.textworld import TextWorldEnvironment
from coach.environments.textworld.environment import find_games
from coach.environments.textworld.games import demangled

pytestmark = pytest.mark.filterwarnings("ignore:Game .* is not fully supported")
needs_planner = pytest.mark.skipif(not importlib.util.find_spec("fast_downward"), reason="needs textworld[pddl]")

DOMAIN = """(define (domain home) (:requirements :strips :typing) (:types receptacle item)
  (:predicates (wet ?r - receptacle) (at ?r - receptacle) (on ?o - item ?r - receptacle) (held ?o - item))
  (:action walk :parameters (?s - receptacle ?r - receptacle)
    :precondition (at ?s) :effect (and (not (at ?s)) (at ?r)))
  (:action lift :parameters (?o - item ?r - receptacle)
    :precondition (and (at ?r) (on ?o ?r)) :effect (and (not (on ?o ?r)) (held ?o)))
  (:action place :parameters (?o - item ?r - receptacle)
    :precondition (and (at ?r) (held ?o)) :effect (and (not (held ?o)) (on ?o ?r))))"""
PROBLEM = """(define (problem one) (:domain home)
  (:objects Desk_bar_1 Desk_bar_2 Sink_bar_1_bar_SinkBasin - receptacle ITEM_bar_7 - item)
  (:init (at Desk_bar_1) (on ITEM_bar_7 Desk_bar_2) (wet Sink_bar_1_bar_SinkBasin))
  (:goal (on ITEM_bar_7 Sink_bar_1_bar_SinkBasin)))"""
RULES = {
    "intro": "-= Welcome to TextWorld, ALFRED! =-\n\nYou are at home.\n\nYour task is to: wash the ITEM.",
    "walk": "You arrive at loc 3. You see [{o.name | on(o:item, r:receptacle)}].",
    "list_empty": "nothing",
}
ACTIONS = """
action walk { template :: "go to {r}"; feedback :: "#walk#"; }
action lift { template :: "take {o} from {r}"; feedback :: "You take the {o.name}."; }
action place { template :: "move {o} to {r}"; feedback :: "Done."; }"""


def write_pddl(file, item="mug", **more):
    rules = json.dumps({name: [{"rhs": text}] for name, text in RULES.items()})
    game = {"pddl_domain": DOMAIN, "pddl_problem": PROBLEM, "grammar": f'grammar :: """{rules}""";{ACTIONS}'} | more
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(game).replace("ITEM", item))


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    """A generated game: take the apple in the kitchen to win, or eat the pie to lose."""
    textworld = pytest.importorskip("textworld")
    maker = textworld.GameMaker()
    hall, kitchen = maker.new_room("hall"), maker.new_room("kitchen")
    maker.connect(hall.east, kitchen.west)
    maker.set_player(hall)
    apple, pie = maker.new("f", "apple"), maker.new("f", "pie")
    kitchen.add(apple)
    maker.inventory.add(pie)
    won = textworld.generator.Event(conditions={maker.new_fact("in", apple, maker.inventory)})
    lost = textworld.generator.Event(conditions={maker.new_fact("eaten", pie)})
    maker.quests = [textworld.generator.Quest(win_events=[won], fail_events=[lost])]
    game = maker.build()
    game.metadata["walkthrough"] = ["go east", "take apple"]
    options = textworld.GameOptions()
    folder = tmp_path_factory.mktemp("stories")
    options.path = str(folder / "apple.z8")
    textworld.generator.compile_game(game, options)
    return folder


def started(folder, task):
    env = TextWorldEnvironment(folder)
    env.reset(task)
    return env


def act(env, command):
    return env.step({"role": "assistant", "content": f"Thought: hm.\nAction: {command}"})


def seen(env, command):
    return act(env, command).messages[0]["content"].removeprefix("Observation: ")


def test_a_story_is_won_or_lost(stories):
    env = TextWorldEnvironment(stories)
    instructions, ok, intro = (message["content"] for message in env.reset("apple.z8"))
    assert "Action:" in instructions and ok == "OK"
    assert "-= Hall =-" in intro and "$$" not in intro and ">" not in intro
    assert env.expert("apple.z8") == ["Action: go east", "Action: take apple"]
    steps = [act(env, command) for command in ("take apple", "Go East.", "take apple")]
    assert [(step.reward, step.done, step.invalid) for step in steps] == [(0, False, False)] * 2 + [(1, True, False)]
    assert steps[0].messages == [{"role": "user", "content": "Observation: You can't see any such thing."}]
    env.reset("apple.z8")
    lost = act(env, "eat pie")
    assert (lost.reward, lost.done) == (0, True)


def test_commands_stay_inside_the_story(stories, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = started(stories, "apple.z8")
    chains = ["look. save", "look then script", "me, save", "look\n\\_save", "\\help", "x" * 300, "é\0", ""]
    for command in ["SAVE", "restore", "script on", "transcripts", "restart", "q", "oops save", "tw-print", *chains]:
        assert act(env, command).invalid, command
    assert env.step({"role": "assistant", "content": "go east"}).invalid
    assert not list(tmp_path.iterdir())
    assert seen(env, "go east").startswith("-= Kitchen =-")


def test_stories_in_threads_and_copies(stories):
    def play(number):
        env = started(stories, "apple.z8")
        act(env, "go east" if number % 2 else "look")
        other = env.copy()
        act(env, "go west")
        env.close()
        return act(other, "take apple").reward

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(play, range(8))) == [0, 1] * 4


def test_broken_stories_are_named(stories, tmp_path):
    shutil.copy(stories / "apple.z8", tmp_path / "alone.z8")
    (tmp_path / "cut.z8").write_bytes((stories / "apple.z8").read_bytes()[:9000])
    env = TextWorldEnvironment(tmp_path)
    for task, message in (("alone.z8", "no alone.json"), ("cut.z8", "not a whole"), ("other.z8", "no game")):
        with pytest.raises(CoachError, match=message):
            env.reset(task)


@pytest.mark.parametrize(("name", "module"), [("a.z8", "textworld"), ("a.tw-pddl", "fast_downward")])
def test_a_missing_package_is_named(tmp_path, monkeypatch, name, module):
    write_pddl(tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CoachError, match="pip install 'textworld"):
        TextWorldEnvironment(tmp_path)


def test_alfworlds_layout(tmp_path):
    root = tmp_path / "json_2.1.1"
    for folder in ("train", "valid_seen", "valid_unseen", "valid_train"):
        write_pddl(root / folder / "pick-Mug/trial/game.tw-pddl", solvable=True)
    write_pddl(root / "train/pick-Cup/trial/game.tw-pddl", solvable=False)
    write_pddl(root / "train/pick-AppleSliced/trial/game.tw-pddl", solvable=True)
    write_pddl(root / "train/pick_and_place_with_movable_recep/trial/game.tw-pddl", solvable=True)
    splits = {"train": "train", "valid_seen": "validation", "valid_unseen": "test"}
    games = {f"{folder}/pick-Mug/trial/game.tw-pddl": split for folder, split in splits.items()}
    assert find_games(tmp_path, ()) == find_games(root, ()) == (root, games)
    assert find_games(root, (("test", "valid_seen"),))[1] == {"valid_seen/pick-Mug/trial/game.tw-pddl": "test"}
    for chosen, message in (
        ({"dev": "train"}, "unknown split"),
        ({"test": "none"}, "holds no game"),
        ({"train": "train", "test": "train/pick-Mug"}, "in two splits"),
    ):
        with pytest.raises(CoachError, match=message):
            TextWorldEnvironment(root, splits=chosen)


def test_a_plain_folder_is_split_by_name(tmp_path):
    for number in range(1000):
        (tmp_path / f"{number}.z8").touch()
    splits = list(find_games(tmp_path, ())[1].values())
    assert [splits.count(name) for name in ("train", "validation", "test")] == pytest.approx([700, 100, 200], abs=45)


def test_demangled_names():
    ids = ["mug_bar__minus_01_dot_5", "agent1", "mug_bar__plus_00_dot_2", "sink_bar_1_bar_sinkbasin", "sink_bar_1"]
    assert [demangled(ids).get(id_) for id_ in ids] == ["mug 2", None, "mug 1", "sinkbasin 1", "sink 1"]


@needs_planner
def test_a_pddl_game_is_played_as_in_alfworld(tmp_path):
    write_pddl(tmp_path / "train/game.tw-pddl")
    env, arguments = TextWorldEnvironment(tmp_path, instructions="Go."), list(sys.argv)
    opening = [message["content"] for message in env.reset(*env.tasks("train"))]
    assert opening == ["Go.", "OK", "You are at home.\nYour task is to: wash the mug."]
    commands = ["take mug 1 from desk 1", "go to desk 1", "take mug 1 from desk 1", "go to sinkbasin 1"]
    answers = ["Nothing happens.", "You see mug 1.", "You take the mug 1.", "You see nothing."]
    assert [seen(env, command) for command in commands] == answers
    for command, one in (("put mug 1 in/on sinkbasin 1", env.copy()), ("move mug 1 to sinkbasin 1", env)):
        step = act(one, command)
        assert (step.reward, step.done) == (1, True)
    assert sys.argv == arguments


@needs_planner
def test_pddl_games_take_turns_on_the_planner(tmp_path):
    items = ["mug", "cup", "pan"]
    for item in items:
        write_pddl(tmp_path / f"{item}.tw-pddl", item)

    def play(item):
        env, rewards = started(tmp_path, f"{item}.tw-pddl"), []
        for turn in env.expert(f"{item}.tw-pddl"):
            act(env.copy(), "go to desk 2")
            rewards.append(env.step({"role": "assistant", "content": turn}).reward)
        return rewards

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(play, items * 2)) == [[0, 0, 0, 1]] * 6


@needs_planner
def test_pddl_games_that_cannot_be_won_or_started(tmp_path):
    write_pddl(tmp_path / "short.tw-pddl", walkthrough=["go to desk 1"])
    write_pddl(tmp_path / "broken.tw-pddl", pddl_problem="(define")
    env = TextWorldEnvironment(tmp_path)
    assert env.expert("short.tw-pddl") is None
    with pytest.raises(CoachError, match=r"broken\.tw-pddl: cannot start"):
        env.reset("broken.tw-pddl")
