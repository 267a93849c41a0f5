"""IPR from end to end: SFT, evaluate, and then rounds of explore, score, pair, train and evaluate."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from coach.agents import exploration, results
from coach.agents.config import AgentCommand, IPRConfig
from coach.agents.exploration import CHUNK, TrajectoryCollector
from coach.agents.inputs import Inputs
from coach.agents.stage_folder import StageFolder
from coach.agents.stage_training import ModelLoader, StageTrainer
from coach.agents.trajectories import Row, State, Trajectory, from_turns, make_pairs, sides_to_score, state_of
from coach.algorithms.dpo import DPO
from coach.callbacks.base import Callback, CallbackHandler
from coach.callbacks.logs import say
from coach.callbacks.optional import load_callbacks
from coach.config.base import PRIVATE
from coach.config.model import loading_pretrain
from coach.data.batching import drawn
from coach.data.inputs import Data
from coach.environments import load_environment
from coach.environments.base import EnvironmentFactory
from coach.environments.episode import Start
from coach.errors import CoachError
from coach.jobs.dry_run import RunPlan, chosen_strategy, plan_memory, start_ranks
from coach.jobs.job import data_of
from coach.models import adapter, load_tokenizer, loading, origin
from coach.runs import files
from coach.runs.exports import Card
from coach.runs.report.page import REPORT, write_own_report
from coach.runs.settings import shown
from coach.strategies import Strategy, signals
from coach.strategies.prepared import PreparedModel
from coach.trainers import choosing
from coach.trainers.identity import CONFIG, code_identity, digest
from coach.trainers.memory import Machine
from coach.trainers.messages import resume_hint
from coach.trainers.migration import stored_record, with_stored_defaults
from coach.watchdog import set_kill_note

_CALLBACK_STATES = "callbacks.json"


class IPRPipeline:
    """Use it in a `with` block, which locks the folder. Every rank calls every method.

    A stage gives the content of its file. If that is not there yet, it runs first, and so do the stages that it needs.
    `data` holds expert trajectories; without it the environment's `expert` plays. `callbacks` see each training,
    and in `run` each round.
    """

    def __init__(
        self,
        strategy: Strategy,
        make_env: EnvironmentFactory,
        config: IPRConfig,
        *,
        data: Data | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.strategy, self._world = strategy, strategy.world
        config = with_stored_defaults(config).with_rates(
            lora=bool(config.lora_rank or adapter.is_adapter(config.pretrain))
        )
        tokenizer = load_tokenizer(config.pretrain, **config.source_options()) if tokenizer is None else tokenizer
        self._inputs = Inputs.read(make_env, data, config, self._world)
        self.config, config = config, self._choose(config)
        self._folder = StageFolder(self._world, self._say)
        self._hooks = RoundHooks(callbacks, strategy)
        self._loader = ModelLoader(strategy, config)
        self._trainer = StageTrainer(strategy, self._loader, tokenizer, replace(config, report=False), callbacks)
        self._collector = TrajectoryCollector(strategy, self._inputs.make_agent_env, tokenizer, config, self._say)

    def _choose(self, config: IPRConfig) -> IPRConfig:
        """The settings for the stages, with what is automatic chosen once for all of them."""
        machine, record = Machine.of(self._world), self._world.once(lambda: stored_record(config))
        with loading_pretrain(config):
            estimate = RunPlan.of(DPO(config), config, self._world.size, {}).estimate(machine, record, self.strategy)
        values = choosing.chosen(estimate, config)
        self._chosen = values | choosing.layout_of(machine)
        self._announcement = list(choosing.announcement(values, (record or {}).get("chosen")))
        return config.with_defaults({name: value for name, value in values.items() if name != "strategy"})

    def __enter__(self) -> Self:
        strategy = self.strategy
        resolved = {"seed": strategy.seed, "precision": strategy.precision}
        output = self.config.output or strategy.new_run_folder("agent")
        self.config = replace(self.config, output=output)
        settings = {"strategy": strategy.name} | asdict(self.config) | resolved
        self._card = Card.of(settings, {"trainer": type(self).__name__}, self.config.pretrain)
        self._folder.open(self.config, settings, self._contents, self._chosen)
        return self

    def _contents(self) -> Row:
        """Fingerprints of what the settings only name: the data, the tasks, the model and the environment's code."""
        contents: Row = {
            name: digest(content) for name, content in (self._inputs.contents | self._trainer.contents()).items()
        }
        contents[CONFIG + "pretrain"] = origin.result_settings(loading.load_config(self.config.pretrain))
        return contents | code_identity("env", self._inputs.make_env, self._world, not hasattr(self.config, "env_args"))

    def __exit__(self, *_: object) -> None:
        self._collector.close()
        self._folder.close()
        self._loader.free()

    def run(self) -> Row:
        """Run all stages that are not finished. Returns the content of results.json."""
        for line in resume_hint(self.config.output):
            set_kill_note(line)
        try:
            with signals.deferred(), self._world.rescuing(self._say_resume_hint):
                summary = self._run()
                self._world.each(signals.check)
        except signals.Interrupted as interruption:
            raise signals.ending(interruption.args[0]) from None
        if not any(row["steps"] for row in summary["rounds"]) and len(summary["rounds"]) > 1:
            raise CoachError(
                "the run made no update: it has no SFT, and no round had a pair to learn from. Lower traj_threshold "
                "and step_threshold, or give tasks in which the agent and the expert differ"
            )
        path = self._folder.path
        state = "finished" if len(summary["rounds"]) > self.config.rounds else "stopped"
        self._say(f"The run is {state}. {results.best_line(summary)}. The model is in {path / 'model'}")
        if state == "stopped":
            self._say_resume_hint()
        if self._reported:
            self._say(f"The report is in {path / REPORT}")
        return summary

    def _run(self) -> Row:
        with self._hooks.running(self.config):
            if not self._folder.has(f"round-{self.config.rounds}/test.json"):
                self._say("\n".join([self._opening(), *self._announcement]))
            for number in range(self.config.rounds + 1):
                if not self._folder.has(f"round-{number}/test.json"):
                    if number and self._hooks.stopped():
                        self._folder.note_stop(number - 1)
                        break
                    self.train(number)
                    self.evaluate(number, "validation")
                    self.evaluate(number, "test")
                    self._say(results.round_line(self.report()["rounds"][number]))
                self._hooks.end_round(number, partial(self._round, number))
            summary = self.report()
            self._reported = self.config.report and self._world.once(lambda: write_own_report(self._folder.path))
        return summary

    def experts(self) -> list[Row]:
        """The expert trajectories as they play in the environment, with their outcomes."""
        return self._folder.stage(
            "experts.json", lambda: [expert.row() for expert in self._inputs.play_experts(self._world)]
        )

    def train(self, number: int) -> Row:
        """Round 0 is SFT. A later round learns from its pairs, and with none it keeps the last round's model."""

        def work() -> Row:
            output = self._folder.path / f"round-{number}/training"
            if number == 0:
                trained = self._trainer.sft(self._experts, output, self._validation_reward)
            else:
                trained = self._trainer.round(self.pairs(number), self._run_of(number - 1), self._run_of(0), output)
            self._trainer.release()
            self._hooks.save()
            if number and not trained["trained_pairs"]:
                self._say(f"Round {number} has no pair to learn from, and keeps the last round's model")
                return trained | {"model_round": self.train(number - 1)["model_round"]}
            return trained | {"model_round": number}

        row = self._stage(number, "trained", work, first=0)
        self._folder.remove_checkpoints(f"round-{number}/training")  # they only serve to resume it
        return row

    def evaluate(self, number: int, split: str) -> list[Row]:
        """The round's greedy episodes on the `validation` or the `test` tasks."""
        if split not in ("validation", "test"):
            raise CoachError(f"a round is evaluated on the validation or the test tasks, not on {split!r}")

        def work() -> list[Row]:
            if (source := self.train(number)["model_round"]) != number:
                return self.evaluate(source, split)
            played = exploration.evaluate(self._play(number, greedy=True), getattr(self._inputs.tasks, split))
            self._folder.write_text(f"round-{number}/{split}.txt", lambda: results.readable(played))
            return [episode.row() for episode in played]

        return self._stage(number, split, work, first=0)

    def explore(self, number: int) -> list[Row]:
        """The last round's agent, greedy, continues from each state of the expert trajectories."""

        def work() -> list[Row]:
            picked = self._picked(number)
            if number > 1 and not self.train(number - 1)["trained_pairs"] and picked == self._picked(number - 1):
                return self.explore(number - 1)  # the same model would play the same
            steps = 1 if self.config.pairs == "outcome" else None
            return exploration.explore(self._play(number - 1, greedy=True), self._experts, picked, steps)

        return self._stage(number, "explored", work)

    def step_rewards(self, number: int) -> list[Row]:
        """The step rewards that may decide one of the round's pairs, and that no earlier round has worked out."""

        def work() -> list[Row]:
            sides = sides_to_score(exploration.branches_of(self.explore(number), self._experts), self.config)
            play, known = self._play(0, greedy=False), self._known_step_rewards(number - 1)
            return exploration.score_steps(play, sides, known, self.config.num_samples, self.strategy.seed)

        return self._stage(number, "step_rewards", work)

    def pairs(self, number: int) -> list[Row]:
        """The round's outcome pairs and step pairs."""

        def work() -> list[Row]:
            branches = exploration.branches_of(self.explore(number), self._experts)
            return make_pairs(branches, self._known_step_rewards(number), self.config)

        return self._stage(number, "pairs", work)

    def report(self) -> Row:
        """Write results.json and the best round's model, from the rounds that are finished."""
        finished = 1
        while self._folder.has(f"round-{finished}/test.json"):
            finished += 1
        tasks, rewards = self._inputs.tasks, [expert.reward for expert in self._experts]
        about: Row = {"validation_tasks": len(tasks.validation), "test_tasks": len(tasks.test)}
        about |= {"expert_trajectories": len(rewards), "expert_reward": fmean(rewards)}
        summary = results.summary([self._round(number) for number in range(finished)], **about)
        self._folder.publish(summary, self._run_of(summary["best_round"]), self._card)
        return summary

    def _opening(self) -> str:
        config, strategy, world, tasks = self.config, self.strategy, self._world, self._inputs.tasks
        stages = f"{'SFT and ' * bool(config.sft_epochs)}{config.rounds} round{'s' * (config.rounds != 1)}"
        return (
            f"actor: {shown('pretrain', config.pretrain).replace(PRIVATE, 'a local model')}\n"
            f"tasks: {len(tasks.validation):,} for validation, {len(tasks.test):,} for the test\n"
            f"{stages} under {strategy.name}, in {strategy.precision}, on {world.size} x {world.device.type}, "
            f"into {config.output}\n{''.join(resume_hint(config.output, 'If it ends early, to go on'))}"
        )

    def _round(self, number: int) -> Row:
        validation, test, baseline = (
            [Trajectory.from_row(row) for row in self.evaluate(*which)]
            for which in ((number, "validation"), (number, "test"), (0, "test"))
        )
        row = {"round": number} | results.measures("validation", validation) | results.measures("test", test)
        counts = results.counts(self.explore(number), self.step_rewards(number), self.pairs(number)) if number else {}
        return row | results.gain(test, baseline) | counts | self.train(number)

    def _stage(self, number: int, name: str, work: Callable[[], Any], first: int = 1) -> Any:
        if not first <= number <= self.config.rounds:
            raise CoachError(f"the rounds with that stage are {first} to {self.config.rounds}, and not {number}")
        return self._folder.stage(f"round-{number}/{name}.json", work)

    @cached_property
    def _experts(self) -> list[Trajectory]:
        return [Trajectory.from_row(row) for row in self.experts()]

    def _picked(self, number: int) -> list[int]:
        """The expert trajectories that the round explores. All are explored once before any is repeated."""
        size = len(self._experts)
        count = min(size, self.config.explore_trajectories or size)
        return sorted(set(drawn(size, (number - 1) * count, count, self.strategy.seed, "explore")))

    def _known_step_rewards(self, number: int) -> dict[State, float]:
        """The step rewards of the rounds up to `number`. The SFT model gave them all, so none is ever out of date."""
        rows = (row for earlier in range(1, number + 1) for row in self.step_rewards(earlier))
        return {
            state_of(row["id"], from_turns(row["actions"])): row["step_reward"]
            for row in rows
            if row["step_reward"] is not None
        }

    def _run_of(self, number: int) -> Path:
        """The folder of the training that gave the round's model."""
        return self._folder.path / f"round-{self.train(number)['model_round']}/training"

    def _play(self, number: int, *, greedy: bool) -> exploration.Play:
        """Play with the round's model. Each chunk of episodes is stored, so that a killed run loses one at most."""
        run = self._run_of(number)
        play = partial(self._collector.play, partial(self._loader.for_sampling, run), greedy=greedy)

        def in_chunks(starts: Sequence[Start]) -> list[Trajectory]:
            if len(starts) <= CHUNK:
                return play(starts)
            played: list[Trajectory] = []
            for chunk in (starts[first : first + CHUNK] for first in range(0, len(starts), CHUNK)):
                key = digest([run.parent.name, greedy, [asdict(start) for start in chunk]])
                rows = self._folder.part(key, lambda: [episode.row() for episode in play(chunk)])  # noqa: B023
                played += map(Trajectory.from_row, rows)
                self._say(f"{len(played):,} of {len(starts):,} episodes")
            return played

        return in_chunks

    def _validation_reward(self, model: PreparedModel) -> float:
        play = partial(self._collector.play, lambda: model, greedy=True)
        return fmean(
            episode.reward for episode in exploration.evaluate(play, self._inputs.tasks.validation) if episode.scored
        )

    def _say_resume_hint(self, error: BaseException | None = None) -> None:
        with suppress(OSError):  # the terminal may be gone
            say(*resume_hint(self.config.output) if self._world.rank == 0 else ())

    def _say(self, message: str) -> None:
        if self._world.rank == 0 and self.config.progress:
            say(message)


class RoundHooks:
    """Calls the callbacks' hooks, and is their `PipelineView`. Every rank calls every method.

    A finished training's checkpoints are deleted, so the callbacks' states are also kept in the pipeline's folder.
    """

    config: IPRConfig

    def __init__(self, callbacks: Sequence[Callback], strategy: Strategy) -> None:
        self.strategy, self.round = strategy, 0
        self._hooks, self._world, self._has_callbacks = (
            CallbackHandler(callbacks, strategy.world),
            strategy.world,
            bool(callbacks),
        )
        self._path: Path | None = None
        self._stop_requested = False

    def request_stop(self) -> None:
        """Start no further round."""
        self._stop_requested = True

    def stopped(self) -> bool:
        """Whether any rank has requested a stop."""
        return any(self._world.all_gather(self._stop_requested))

    @contextmanager
    def running(self, config: IPRConfig) -> Iterator[None]:
        """Wrap all rounds: restore the callbacks' states, and call the start and end hooks."""
        self.config, self._stop_requested = config, False
        self._path = Path(str(config.output), _CALLBACK_STATES) if self._has_callbacks else None
        self._hooks.attach(pipeline=self)
        try:
            saved = self._world.once(self._read)
            self.round = saved["round"]
            self._world.each(lambda: self._hooks.load_state_dict(saved["states"]))
            self._fire("on_pipeline_start")
            yield
            self._fire("on_pipeline_end")
        finally:
            self._hooks.attach(pipeline=None)
            self._path = None

    def end_round(self, number: int, results: Callable[[], dict[str, Any]]) -> None:
        """Tell the callbacks of a finished round, unless an earlier start has."""
        if self._path and number >= self.round:
            self._hooks.fire("on_round_end", results())
            self._world.each(self._hooks.check)
            self.round = number + 1
            self.save()

    def save(self) -> None:
        """Write the callbacks' states."""

        def write() -> None:
            if self._path:
                text = json.dumps({"round": self.round, "states": self._hooks.state_dict()})
                files.write_text(self._path, text, private=True)

        self._world.once(write)

    def _fire(self, hook: str) -> None:
        self._hooks.fire(hook)
        self._world.each(self._hooks.check)
        self.save()

    def _read(self) -> dict[str, Any]:
        if not (self._path and self._path.exists()):
            return {"round": 0, "states": {}}
        try:
            return json.loads(self._path.read_bytes())
        except (OSError, ValueError) as error:
            raise CoachError(f"cannot read {self._path} ({error}): delete it to start the callbacks anew") from error


def pipeline_for(settings: AgentCommand) -> tuple[IPRPipeline, list[str]]:
    """The pipeline of `coach agent`, once its checks have passed, and a dry run's report."""
    strategy, callbacks = start_ranks(settings), load_callbacks(settings)
    make_env = load_environment(str(settings.env), **settings.env_args)
    stored = with_stored_defaults(settings)
    estimate, report = plan_memory(DPO(stored), stored, strategy.world, {})
    strategy, data = chosen_strategy(strategy, estimate), data_of(settings, "data", {})
    return IPRPipeline(strategy, make_env, settings, data=data, callbacks=callbacks), report
