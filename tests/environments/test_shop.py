import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from coach.environments.shop import ShopEnvironment, write_shop
from coach.environments.shop.catalogue import Goal, Product, reward, type_match
from coach.errors import CoachError

SMALL = {"products": 24, "goals": 120, "test": 20, "validation": 30}
LEVEL = " \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} "

SHIRT = Product(
    asin="B1",
    title="Acme Cotton Shirt",
    price=20.0,
    price_tag="$20.0",
    query="shirts",
    categories=("Fashion", "Men", "Shirts"),
    attributes=("machine wash",),
    bullets=("Has a Slim Fit",),
)
GOAL = Goal(
    instruction="", product=SHIRT, attributes=("machine wash", "slim fit"), options=("navy blue", "xl"), price_limit=20
)
STRANGER = replace(SHIRT, query="other", categories=("Fashion", "Women"))


@pytest.mark.parametrize(
    ("changes", "chosen", "expected"),
    [
        ({}, ["navy blue", "xl"], 5 / 5),
        ({}, [], 3 / 5),
        ({}, ["sky blue", "xs"], 4 / 5),  # both blues are reduced to "blue"
        ({}, ["navy"], 3 / 5),
        ({"price": 20.01}, ["xl"], 3 / 5),
        ({"attributes": ("wash in a machine",)}, [], 3 / 5),  # a superset of the words has ratio 100
        ({"attributes": ("machine washed",)}, [], 3 / 5),  # 2 * 12 / 26 = 92
        ({"attributes": ("machine washables",)}, [], 2 / 5),  # 2 * 12 / 29 = 83
        ({"attributes": (), "bullets": ()}, [], 1 / 5),
        ({"attributes": (), "bullets": (), "description": "MACHINE WASH it", "title": "Slim Fit Shirt"}, [], 3 / 5),
        ({"title": "Teapot"}, ["navy blue", "xl"], 0),
    ],
)
def test_reward(changes, chosen, expected):
    assert reward(GOAL, replace(SHIRT, **changes), chosen) == pytest.approx(expected)


FIVE = "Acme Washable Cotton Shirt with Pocket for Men 2XL"
ELEVEN = f"{FIVE} Summer Beach Party Travel Work Gift"


@pytest.mark.parametrize(
    ("wanted", "bought", "expected"),
    [
        (FIVE, replace(SHIRT, title="Washable Teapot with 2XL"), 0),
        (ELEVEN, replace(SHIRT, title="Shirt"), 0.1),
        (FIVE, replace(STRANGER, title="Shirt"), 0.5),
        (FIVE, replace(STRANGER, title="Cotton Shirt"), 1),
        (FIVE, replace(STRANGER, title="Shirt", query="shirts"), 1),
        (FIVE, replace(STRANGER, title="Shirt", categories=("Men", "Fashion")), 1),
        ("501", STRANGER, 0.5),
    ],
)
def test_type(wanted, bought, expected):
    assert type_match(replace(SHIRT, title=wanted), bought) == expected


def test_a_doubtful_type_halves_the_reward():
    goal = replace(GOAL, product=replace(SHIRT, title=FIVE))
    assert reward(goal, replace(STRANGER, title="Shirt"), ["xl"]) == pytest.approx(0.5 * 4 / 5)


def row(asin, name, **changes):
    fields = {"query": " Mugs", "product_category": LEVEL.join(["Home", "Mugs"]), "pricing": "", "images": [""]}
    empty = {"full_description": "", "small_description": "", "customization_options": ""}
    return {"asin": asin, "name": name, **fields, **empty, **changes}


MUG = row(
    "B0MUG",
    "Steel Travel Mug",
    pricing="$1,200.00 - $1,300.50",
    full_description="Keeps tea hot.",
    small_description=["Dishwasher safe", "No leaks"],
    customization_options={"Color": [{"value": "Red/White "}, {"value": "Green"}], "Size": None},
)
FILES = {
    "products": [*(row(f"B{n}", f"Plain Mug {n}") for n in range(60)), MUG, row("nan", "Mug"), row("B0MUG", "Again")],
    "attributes": {"B0MUG": {"attributes": ["bpa free"], "instruction": "Find a mug", "instruction_attributes": ["a"]}},
    "goals": {
        "B0MUG": [
            {"instruction": "skipped", "instruction_attributes": [], "instruction_options": []},
            {"instruction": "a green mug.", "instruction_attributes": ["bpa free"], "instruction_options": ["green"]},
        ]
    },
    "reviews": [{"asin": "B0MUG", "average_rating": 4.5, "reviews": [{"title": "Good", "stars": 5, "review": "Hot."}]}],
}


def from_files(folder, **changes):
    arguments = {"test": 1, "validation": 0} | FILES | changes
    for name, content in arguments.items():
        if isinstance(content, list | dict):
            arguments[name] = folder / f"{name}.json"
            arguments[name].write_text(json.dumps(content))
    return ShopEnvironment(**arguments)


def act(env, *actions):
    return [env.step({"role": "assistant", "content": f"Thought: so.\nAction: {action}"}) for action in actions][-1]


def page(env, *actions):
    """The fields after the instruction."""
    return act(env, *actions).messages[0]["content"].split(" [SEP] ")[2:]


@pytest.fixture
def mugs(tmp_path):
    env = from_files(tmp_path)
    assert env.reset(0)[-1]["content"] == "WebShop [SEP] Instruction: [SEP] a green mug [SEP] Search"
    return env


def test_pages(mugs):
    assert act(mugs, "search[TEAS]").messages[0]["content"] == (
        "Observation: Instruction: [SEP] a green mug [SEP] Back to Search [SEP] Page 1 (Total results: 1) [SEP] "
        "Next > [SEP] B0MUG [SEP] Steel Travel Mug [SEP] $1200.0 to $1300.5"
    )
    top = ["Back to Search", "< Prev"]
    facts = ["Steel Travel Mug", "Price: $1200.0 to $1300.5", "Rating: 4.5"]
    item = [*top, "color", "red | white", "green", *facts, "Description", "Features", "Reviews", "Buy Now"]
    assert page(mugs, "click[b0mug]") == item
    assert page(mugs, "click[description]") == [*top, "Keeps tea hot."]
    assert page(mugs, "click[< prev]", "click[Features]") == [*top, "Dishwasher safe", "No leaks"]
    assert page(mugs, "click[< Prev]", "click[Reviews]") == [*top, '"Good"', "5", "Hot."]
    assert page(mugs, "click[Back to Search]") == ["a green mug", "Search"]


def test_results_are_ranked_and_paged(mugs):
    first = page(mugs, "search[travel mug]")
    assert first[1:7] == ["Page 1 (Total results: 50)", "Next >", "B0MUG", "Steel Travel Mug", first[5], "B0"]
    assert len(first) == 3 + 10 * 3
    assert page(mugs, "click[B9]") == first
    second = page(mugs, "click[Next >]")
    assert second[1:7] == ["Page 2 (Total results: 50)", "< Prev", "Next >", "B9", "Plain Mug 9", "$100.0"]
    assert page(mugs, "click[B9]", "click[< Prev]") == second
    assert page(mugs, "click[< Prev]") == first


@pytest.mark.parametrize(("words", "total"), [('"tea', 1), ("NEAR(tea* AND ^", 1), ("text: -", 0), ("\0\ud800", 0)])
def test_a_search_is_only_words(mugs, words, total):
    assert page(mugs, f"search[{words}]")[1] == f"Page 1 (Total results: {total})"


@pytest.mark.parametrize(
    ("clicks", "expected"),
    [
        (["Green"], 1),
        (["green", "red | white"], 2 / 3),
        (["green", "Features", "< Prev"], 1),
        (["green", "< Prev", "B0MUG"], 2 / 3),
    ],
)
def test_the_last_choice_on_the_product_counts(mugs, clicks, expected):
    step = act(mugs, "search[tea]", *(f"click[{label}]" for label in ["B0MUG", *clicks, "Buy Now"]))
    assert (step.reward, step.done) == (pytest.approx(expected), True)


def test_wrong_actions_change_nothing(mugs):
    results = act(mugs, "search[tea]")
    assert act(mugs, "click[Buy Now]") == act(mugs, "open[B0MUG]") == results
    for step in (act(mugs, "search[]"), mugs.step({"role": "assistant", "content": "click[B0MUG]"})):
        assert step.invalid and not step.done and "Invalid format" in step.messages[0]["content"]
    assert "Buy Now" in page(mugs, "click[B0MUG]")


def test_a_copy_goes_its_own_way(mugs):
    act(mugs, "search[tea]", "click[B0MUG]")
    twin = mugs.copy()
    assert act(twin, "click[green]", "click[Buy Now]").reward == 1
    assert act(mugs, "click[Buy Now]").reward == pytest.approx(2 / 3)


def test_synthetic_goals_cover_the_options(tmp_path):
    env = from_files(tmp_path, goals=None, test=2)
    wishes = {env.reset(task)[-1]["content"].split(" [SEP] ")[2] for task in env.tasks("test")}
    assert wishes == {"Find a mug with color: green", "Find a mug with color: red | white"}


def test_goals_have_webshops_numbers_and_price_limits(tmp_path):
    wish = {"instruction_attributes": ["plain"], "instruction_options": []}
    env = from_files(tmp_path, goals={f"B{n}": [wish | {"instruction": str(n)}] for n in range(8)}, test=[5, 2])
    wishes = [env.reset(task)[-1]["content"].split(" [SEP] ")[2].split(", ") for task in range(8)]
    assert [int(number) for number, _ in wishes] == [6, 7, 0, 5, 3, 1, 4, 2]  # random.shuffle after random.seed(233)
    assert {limit for _, limit in wishes} <= {f"and price lower than {limit}.00 dollars" for limit in (120, 130, 140)}
    assert (env.tasks("test"), env.tasks("train")) == ((5, 2), (0, 1, 3, 4, 6, 7))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"products": [MUG, {"asin": "B2"}]}, r"products.json, row 2.*product_category must be a text, but is missing"),
        ({"products": [MUG | {"pricing": "12,50"}]}, "row 1: pricing must be like"),
        ({"products": [MUG | {"customization_options": {"Color": ["red"]}}]}, "row 1, Color: expected a JSON object"),
        ({"products": "absent.json"}, "absent.json: cannot read"),
        ({"products": 5}, "need their file of products"),
        ({"goals": [1]}, "goals.json: expected a JSON object"),
        ({"goals": {"B7": [{"instruction": "x"}]}}, "B7: instruction_attributes must be a list"),
        ({"goals": {"other": []}}, "has no goal for a product"),
        ({"goals": 5}, "name a file of goals"),
        ({"goals": None, "attributes": None}, "name the goals"),
        ({"test": 2}, "test is 2, but 1 of the 1 goals"),
        ({"test": -1}, "test must be a file or a whole number"),
        ({"test": [1]}, "row 1: a task is a number from 0 to 0"),
        ({"test": [0], "validation": [0]}, "task 0 is in both"),
        ({"haste": 2}, "haste must be"),
    ],
)
def test_bad_input_is_named(tmp_path, changes, message):
    with pytest.raises(CoachError, match=message):
        from_files(tmp_path, **changes)


def test_an_empty_list_of_held_out_tasks_is_refused(tmp_path):
    with pytest.raises(CoachError, match=r"test\.json lists no task"):
        from_files(tmp_path, test=[])


def test_bad_requests_are_named(mugs):
    with pytest.raises(CoachError, match="no task -1"):
        mugs.reset(-1)
    with pytest.raises(CoachError, match="unknown split 'dev'"):
        mugs.tasks("dev")
    with pytest.raises(CoachError, match="only 27 different goals"):
        ShopEnvironment(products=1)


def demonstration(task, **arguments):
    env = ShopEnvironment(**SMALL, **arguments)
    messages = env.reset(task)
    steps = [env.step({"role": "assistant", "content": turn}) for turn in env.expert(task)]
    assert [step.done for step in steps] == [False] * (len(steps) - 1) + [True]
    return messages, steps


def test_no_two_generated_tasks_ask_for_the_same():
    env = ShopEnvironment(**SMALL)
    splits = [env.tasks(split) for split in ("test", "validation", "train")]
    assert [len(tasks) for tasks in splits] == [20, 30, 70]
    wishes = {env.reset(task)[-1]["content"].partition(", and price")[0] for tasks in splits for task in tasks}
    assert len(wishes) == 120


def test_careful_demonstrations_score_1_from_any_thread():
    with ThreadPoolExecutor(8) as pool:
        played = list(pool.map(lambda task: demonstration(task, seed=3), range(120)))
    assert {steps[-1].reward for _, steps in played} == {1}
    assert played[:9] == [demonstration(task, seed=3) for task in range(9)]
    assert played[:9] != [demonstration(task, seed=4) for task in range(9)]


def test_haste_is_the_share_of_faulty_demonstrations():
    rewards = [demonstration(task, haste=0.75)[1][-1].reward for task in range(120)]
    assert 80 <= sum(value < 1 for value in rewards) <= 100


def test_the_expert_leaves_a_product_without_the_option(tmp_path):
    decoy = row("B1", "Mug", full_description="bpa free green", pricing="$1")
    env = from_files(tmp_path, products=[decoy, MUG])
    actions = [turn.partition("Action: ")[2] for turn in env.expert(0)]
    clicks = ["B1", "< Prev", "B0MUG", "green", "Buy Now"]
    assert actions == ["search[bpa free mugs green]", *(f"click[{label}]" for label in clicks)]


def test_written_files_are_the_same_shop(tmp_path):
    write_shop(tmp_path, **SMALL, haste=0.5)
    names = {"products": "items_shuffle", "attributes": "items_ins_v2", "goals": "items_human_ins"}
    names |= {"test": "test_indices", "validation": "validation_indices"}
    env = ShopEnvironment(**{key: tmp_path / f"{name}.json" for key, name in names.items()})
    trajectories = json.loads((tmp_path / "expert.json").read_text())
    assert [one["id"] for one in trajectories] == list(env.tasks("train")) == list(range(50, 120))
    for one in trajectories:
        assert [turn["from"] for turn in one["conversations"]] == ["human", "gpt"] * (len(one["conversations"]) // 2)
        texts = [turn["value"] for turn in one["conversations"]]
        assert [message["content"] for message in env.reset(one["id"])] == texts[:3]
        steps = [env.step({"role": "assistant", "content": text}) for text in texts[3::2]]
        assert [step.messages[0]["content"] for step in steps[:-1]] == texts[4::2]
        assert steps[-1].reward == one["reward"]
    with pytest.raises(CoachError, match=r"already has items_shuffle\.json"):
        write_shop(tmp_path, **SMALL)
