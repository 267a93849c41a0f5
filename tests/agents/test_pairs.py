"""Step rewards and pairs on the lock, against numbers worked out by hand."""

from collections import Counter
from dataclasses import replace

import pytest

from coach.agents import IPRConfig, exploration, results
from coach.agents.experts import Demonstration, play_experts
from coach.agents.trajectories import Branch, Trajectory, from_turns, make_pairs, sides_to_score, state_of
from coach.data.messages import to_messages
from coach.strategies.world import World
from tests.agents.lock import Lock, expert_row

# Task 0 has the code aaa and task 7 bbb. The second expert is poor: it gets 0.25, and the first 0.75.
EXPERTS = {0: "aaa", 7: "baa"}
# How the agent goes on from each of their prefixes.
AGENT = {(0, ""): "abb", (0, "a"): "bb", (0, "aa"): "b", (7, ""): "bbb", (7, "b"): "bb", (7, "ba"): "a"}
# The four rollouts from each state.
ROLLOUTS = {(0, "aa"): "aaab", (0, "ab"): "aabb", (7, "ba"): "bbbb", (7, "bb"): "aaab"}


class Scripted:
    """Plays from a table, and notes each start."""

    def __init__(self, table, rollouts=False):
        self.table, self.rollouts, self.seen = table, rollouts, Counter()

    def __call__(self, starts):
        return [self.play(start) for start in starts]

    def play(self, start):
        env, given = Lock(), "".join(message["content"] for message in start.replay)
        messages, own = env.reset(start.task), self.table[start.task, given]
        own = own[self.seen[start.task, given]] if self.rollouts else own
        self.seen[start.task, given] += 1
        first = len(messages) + 2 * len(given)
        for letter in given + own:
            step = env.step(action := {"role": "assistant", "content": letter})
            messages += [action, *step.messages]
        assert step.done
        return Trajectory(start.task, messages, first, step.reward, "done")


def branches(agent=AGENT, steps=3, experts=EXPERTS):
    given = [
        Demonstration(task, to_messages(expert_row(task, own)["conversations"], "")) for task, own in experts.items()
    ]
    played = play_experts(Lock, given, IPRConfig(pretrain="none"), World.alone(), None)
    return exploration.branches_of(exploration.explore(Scripted(agent), played, range(len(played)), steps), played)


def found(explored, rollouts=ROLLOUTS, known=(), **settings):
    """The step rewards by state, and each pair as (task, prefix, winner, chosen, rejected)."""
    config = IPRConfig(pretrain="none", **settings)
    scored = exploration.score_steps(Scripted(rollouts, True), sides_to_score(explored, config), dict(known), 4, seed=0)
    values = dict(known) | {state_of(row["id"], from_turns(row["actions"])): row["step_reward"] for row in scored}
    pairs = [
        (pair["id"], letters(pair["prompt"][2:]), pair["winner"], letters(pair["chosen"]), letters(pair["rejected"]))
        for pair in make_pairs(explored, values, config)
    ]
    return {(row["id"], letters(row["actions"])): row["step_reward"] for row in scored}, pairs


def letters(turns):
    return "".join(turn["value"] for turn in turns if turn["from"] == "gpt")


def test_step_rewards_and_pairs():
    explored = branches()
    assert [branch.expert.reward for branch in explored] == [0.75] * 3 + [0.25] * 3
    assert [branch.agent.reward for branch in explored] == [0.25, 0.25, 0.5, 0.75, 0.75, 0.25]
    step_rewards, pairs = found(explored)
    # First steps need none. A last step has its outcome, and after "ba" the two sides are the same.
    assert step_rewards == {
        (0, "aa"): (0.75 + 0.75 + 0.75 + 0.5) / 4,
        (0, "ab"): (0.5 + 0.5 + 0.25 + 0.25) / 4,
        (7, "bb"): (0.5 + 0.5 + 0.5 + 0.75) / 4,
        (7, "ba"): 0.5,
    }
    assert pairs == [
        (0, "", "expert", "aaa", "abb"),
        (0, "a", "expert", "aa", "bb"),
        (0, "aa", "expert", "a", "b"),
        (7, "", "agent", "bbb", "baa"),
        (7, "b", "agent", "bb", "aa"),
    ]


def test_a_pair_is_in_iprs_format():
    explored = branches()[1:2]
    values = {side.state: side.reward for side in explored[0].sides}
    (pair,) = make_pairs(explored, values, IPRConfig(pretrain="none"))
    expert, agent = expert_row(0, "aaa")["conversations"], expert_row(0, "abb")["conversations"]
    turns = {"prompt": expert[:5], "chosen": expert[5:], "rejected": agent[5:]}
    assert pair == {"id": 0, "step": 1, "winner": "expert"} | turns


@pytest.mark.parametrize(
    ("settings", "states", "kept"),
    [
        # The gaps in step rewards are 0.3125, 0.25 and 0.0625, and those in outcomes 0.5 but for (0, "aa").
        ({"step_threshold": 0.0625}, 4, [(0, ""), (0, "a"), (0, "aa"), (7, "")]),
        ({"step_threshold": 0.25}, 4, [(0, ""), (0, "a"), (7, "")]),
        ({"traj_threshold": 0.25}, 4, [(0, ""), (0, "a"), (7, ""), (7, "b")]),
        ({"traj_threshold": 0.5}, 0, []),
        ({"winner": "expert"}, 2, [(0, ""), (0, "a"), (0, "aa")]),
    ],
)
def test_thresholds_are_strict_and_rollouts_are_made_only_where_they_can_matter(settings, states, kept):
    step_rewards, pairs = found(branches(), **settings)
    assert (len(step_rewards), [pair[:2] for pair in pairs]) == (states, kept)


def test_outcome_and_step_reward_must_agree():
    _, pairs = found(
        branches(), ROLLOUTS | {(7, "bb"): "xxxx", (7, "ba"): "bbbb", (0, "aa"): "bbbb", (0, "ab"): "aaaa"}
    )
    assert [pair[:2] for pair in pairs] == [(0, ""), (0, "aa"), (7, "")]


def test_the_same_first_action_gives_no_step_pair():
    step_rewards, pairs = found(branches(AGENT | {(0, "a"): "ab"})[1:2])
    assert (step_rewards, pairs) == ({}, [])


def test_a_known_step_reward_is_not_rolled_out_again():
    explored = branches()
    step_rewards, pairs = found(explored, known={explored[1].sides[0].state: 0.0})
    assert (0, "aa") not in step_rewards
    assert (0, "a") not in [pair[:2] for pair in pairs]


def test_outcome_pairs_alone():
    assert found(branches(steps=1)) == ({}, [(0, "", "expert", "aaa", "abb"), (7, "", "agent", "bbb", "baa")])


def test_the_length_rule():
    """After "b" the agent gives up at 0.25, which is the expert's outcome too."""
    explored = branches(AGENT | {(7, ""): "bx", (7, "b"): "x"})[3:5]
    assert found(explored) == ({}, [])
    assert found(explored, ROLLOUTS | {(7, "ba"): "aaaa"}, length_rule=True) == ({(7, "ba"): 0.25}, [])
    low = {explored[1].sides[0].state: 0.2}
    assert found(explored, known=low, length_rule=True)[1] == [(7, "b", "agent", "x", "aa")]


def test_the_expert_never_wins_on_length():
    explored = branches({(7, ""): "baa", (7, "b"): "aa"}, experts={7: "bx"})
    assert found(explored, known={explored[1].sides[1].state: 0.0}, length_rule=True) == ({}, [])


def test_a_gap_of_exactly_the_threshold_is_not_enough_after_rounding():
    branch = branches()[0]
    sides = [
        Trajectory(0, one.messages, one.start, r, "done") for one, r in ((branch.expert, 0.8), (branch.agent, 0.7))
    ]
    assert found([Branch(sides[0], 0, sides[1])], traj_threshold=0.1)[1] == []


@pytest.mark.parametrize(("ending", "length"), [("error", 4), ("context", 3)])
def test_a_failure_or_no_turn_gives_no_pair(ending, length):
    branch = branches()[0]
    agent = Trajectory(0, branch.agent.messages[:length], 3, 0.0, ending)
    assert found([Branch(branch.expert, 0, agent)]) == ({}, [])


def test_episodes_that_are_left_out_count_in_no_reward():
    def failed(trajectory):
        return replace(trajectory, reward=9, ending="error", scored=False)

    def play(starts):  # the first rollout from each state fails, and all of task 7
        played = Scripted(ROLLOUTS, True)(starts)
        return [failed(one) if one.task == 7 or not at % 4 else one for at, one in enumerate(played)]

    config, explored = IPRConfig(pretrain="none"), branches()
    sides = sides_to_score(explored, config)
    rows, whole = (exploration.score_steps(one, sides, {}, 4, seed=0) for one in (play, Scripted(ROLLOUTS, True)))
    expected = [pytest.approx(sum(row["outcomes"][1:]) / 3) if row["id"] == 0 else None for row in whole]
    assert [row["step_reward"] for row in rows] == expected
    values = {state_of(row["id"], from_turns(row["actions"])): row["step_reward"] for row in rows}
    assert not [pair for pair in make_pairs(explored, values, config) if (pair["id"], pair["step"]) == (7, 1)]
    good = explored[0].expert
    played = [good, Trajectory.from_row(failed(good).row())]
    measured = results.measures("test", played)
    assert (measured["test_reward"], measured["test_left_out"]) == (0.75, 1)
    assert results.gain(played, [replace(good, reward=0.5)] * 2)["test_gain"] == 0.25
