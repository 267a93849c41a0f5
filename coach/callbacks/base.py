"""The hooks, and what a callback sees of its trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from coach.config.training import TrainConfig
from coach.strategies import Strategy

if TYPE_CHECKING:
    from coach.agents import IPRConfig


class TrainerView(Protocol):
    """A trainer, as its callbacks may use it."""

    strategy: Strategy
    tokenizer: Any
    total_steps: int
    resumed: bool
    """Whether the run goes on from a checkpoint of its own. A fork loads its source's states too, but is a new run."""

    @property
    def config(self) -> TrainConfig:
        """The settings."""

    @property
    def step(self) -> int:
        """How many steps are done, those before a resume included."""

    @property
    def models(self) -> Mapping[str, Any]:
        """The models by role, the policy first."""

    @property
    def optimizers(self) -> Mapping[str, Any]:
        """The optimizers of those that train."""

    def request_stop(self) -> None:
        """End the run on all ranks, with a checkpoint, once the step in progress is done."""

    def request_checkpoint(self, folder: str | Path | None = None) -> None:
        """Write `folder`/step-N, by default in the run folder, once the step in progress is done."""

    def keep_step(self, step: int) -> None:
        """Make the model of `step` the run's result. It is this step, or after a resume one that was kept before."""

    def check_checkpoint_folder(self, folder: str | Path) -> None:
        """Refuse a folder with later checkpoints of another run, which a resume would take for this one's."""


class PipelineView(Protocol):
    """An agent pipeline, as its callbacks may use it."""

    strategy: Strategy
    config: "IPRConfig"
    round: int
    """The round in progress. Round 0 is SFT."""

    def request_stop(self) -> None:
        """Start no further round, on any rank. The best round so far is the result."""


class Callback:
    """Override the hooks that you need. They run on every rank; an error in one ends the run on all."""

    trainer: TrainerView
    """Set before `on_fit_start`."""

    pipeline: PipelineView | None = None
    """Set while an agent pipeline runs. Each of its trainings has another `trainer`."""

    def on_fit_start(self) -> None:
        """After a checkpoint was loaded, if any was."""

    def on_fit_end(self) -> None:
        """After the last step, also when a callback or a signal stopped the run."""

    def on_episode_start(self, episode: int) -> None:
        """An episode is `max_timesteps` timesteps in PPO, and otherwise one step. They count from 0."""

    def on_episode_end(self, episode: int) -> None:
        """After the episode's last timestep, and the step that it may have completed."""

    def on_make_experience_start(self) -> None:
        """Before a timestep's sampling."""

    def on_make_experience_end(self, experience: Any) -> None:
        """With the timestep's `Experience`."""

    def on_learn_epoch_start(self, epoch: int) -> None:
        """Before a pass over a step's responses, or in other trainers over the data."""

    def on_learn_epoch_end(self, epoch: int) -> None:
        """After that pass."""

    def on_learn_batch_start(self) -> None:
        """Before an update."""

    def on_learn_batch_end(self, metrics: dict[str, float], experience: Any) -> None:
        """After an update, with its `Experience`, or in other trainers its list of groups."""

    def on_evaluate(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        """After an evaluation."""

    def on_step_end(self, metrics: dict[str, float]) -> None:
        """With the step's line of metrics.jsonl. What a callback adds to it is logged too."""

    def on_stop(self) -> None:
        """The run ends early, by a signal, a request or an error. A checkpoint can still be asked for."""

    def on_pipeline_start(self) -> None:
        """Before an agent pipeline's work, after the state of an earlier start was loaded."""

    def on_round_end(self, metrics: dict[str, Any]) -> None:
        """With the round's entry in results.json."""

    def on_pipeline_end(self) -> None:
        """After the last round, also when a callback stopped the pipeline."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep across a resume, as JSON data. Rank 0's is stored."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
