"""`coach ppo`, `coach grpo` and `coach trpa`."""

from dataclasses import replace
from typing import Any, TypeVar

from coach.cli.environment import load_env
from coach.cli.reference import check_reference
from coach.cli.training import Training
from coach.config.commands.training import GRPOCommand, OnlineCommand, PPOCommand, TRPACommand
from coach.data import load_prompts, sources
from coach.errors import CoachError
from coach.experience.group_advantages import load_advantage
from coach.models import Actor, Critic, lora
from coach.rewards import Reward, load_reward
from coach.rewards.coverage import check_rows
from coach.rewards.loading import RULES, critic_source, load_rewards, model_rewards, rules_for
from coach.strategies import make_optimizer
from coach.trainers import GRPOTrainer, PPOTrainer, TRPATrainer
from coach.trainers.own_loss import load_policy_loss
from coach.trainers.ppo import load_ptx

S = TypeVar("S", bound=OnlineCommand)


def ppo(settings: PPOCommand) -> None:
    """Train a policy and a critic."""
    training = OnlineTraining("ppo", settings)
    strategy, settings, ptx = training.strategy, training.settings, None
    if settings.ptx_data:
        with training.reading(load_prompts):
            ptx = load_ptx(sources(*settings.ptx_data), training.tokenizer, settings, settings.seed, training.limit)
    if training.ends_as_dry_run():
        return
    rewards, actor, reference = training.load_models()
    with strategy.model_init_context():
        critic = _load_critic(settings.for_critic())
    if settings.critic_lr is None and (lr := training.given.lr_for(lora=bool(lora.adapters(critic)))) != settings.lr:
        training.settings = settings = replace(settings, critic_lr=lr)
    (actor, actor_optim), (critic, critic_optim) = strategy.prepare(
        (actor, make_optimizer(actor, settings)), (critic, make_optimizer(critic, settings.for_critic()))
    )
    options = training.trainer_options()
    trainer = PPOTrainer(strategy, actor, critic, rewards, reference, actor_optim, critic_optim, **options)
    training.fit(trainer, ptx_data=ptx)


def grpo(settings: GRPOCommand) -> None:
    """Train a policy on how a prompt's responses compare."""
    load_advantage(settings.advantage)  # a misspelt name should cost no model loading
    load_policy_loss(settings.policy_loss)
    _train_on_groups(OnlineTraining("grpo", settings), GRPOTrainer)


def trpa(settings: TRPACommand) -> None:
    """Train a policy on the levels of a prompt's responses."""
    _train_on_groups(OnlineTraining("trpa", settings), TRPATrainer)


class OnlineTraining(Training[S]):
    """A training on prompts and rewards, or in an environment."""

    def __init__(self, name: str, settings: S) -> None:
        super().__init__(name, settings)
        check_reference(settings.reference, self.tokenizer)
        with self.reading(load_prompts):
            self._env = load_env(self.settings, self.strategy, self.tokenizer) if settings.env else None
        if not settings.env:
            self.read(load_prompts)
            self._settle_rewards()

    def load_models(self) -> tuple[list[Reward], Actor, Actor | None]:
        """The rewards, the actor, and the reference if the run needs a separate one."""
        settings, rewards = self.settings, []
        if not self._env:
            rewards = load_rewards(settings.reward, strategy=self.strategy, label=settings.reward_label)
        actor = self.load_actor()
        return rewards, actor, self.load_reference(settings.reference, actor) if settings.needs_reference else None

    def trainer_options(self) -> dict[str, Any]:
        own = {"env": self._env} if self._env else {"reward_weights": self.settings.reward_weights}
        return super().trainer_options() | own

    def _settle_rewards(self) -> None:
        """Let the data pick its rules if no reward is named, and refuse rows that the rules cannot score."""
        if not (specs := self.settings.reward or rules_for([*(self.data or ()), *(self.eval_data or ())])):
            raise CoachError(
                "give --reward: a reward model, a classifier, file.py:function, or the rule kk, gsm8k or math"
            )
        self.settings = replace(self.settings, reward=specs)
        # The trainer checks the rows too, for scripts, but by then the models are loaded and a dry run is over.
        # Only rules can judge a row in advance, so a blank stands in for each other reward.
        rewards = [load_reward(spec) if spec in RULES else Reward() for spec in specs]
        warnings = check_rows(rewards, {"data": self.data, "eval_data": self.eval_data}, self.settings)
        if self.settings.dry_run:
            self.strategy.world.warn(*warnings)


def _train_on_groups(training: OnlineTraining[Any], kind: type[GRPOTrainer | TRPATrainer]) -> None:
    if training.ends_as_dry_run():
        return
    rewards, actor, reference = training.load_models()
    training.train(kind, actor, reward=rewards, reference=reference)


def _load_critic(settings: PPOCommand) -> Critic:
    """The names in the other LoRA settings are the actor's, so the critic adapts all its linear layers."""
    source = settings.critic or critic_source(settings.pretrain, model_rewards(settings))
    shared = ["checkpoint", "lora_rank", "lora_alpha", "quantize"]
    shared += ["from_scratch", "router_aux_loss_coef"] if source == settings.pretrain else []
    options = {name: value for name, value in settings.model_options().items() if name in shared}
    return Critic.from_pretrained(source, **options)
