import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from coach import CoachError
from coach.callbacks import Callback, PerformanceEvaluator, SaveCheckpoint
from tests import toy


def ppo(**settings):
    return toy.toy_run("ppo", toy.strategy_named("naive"), **settings)


def in_episodes(**settings):
    return ppo(experience_batch_size=2, **settings)


def test_the_hooks_fire_in_order_and_what_is_left_is_learned_from():
    calls = []

    def noting(name):
        return lambda _, *args: calls.append(f"{name[3:]}{args[0] if args and isinstance(args[0], int) else ''}")

    noter = type("Noter", (Callback,), {name: noting(name) for name in vars(Callback) if name.startswith("on_")})
    in_episodes(callbacks=[noter()], max_epochs=2)[1](num_episodes=2, max_timesteps=2, update_timesteps=3)
    timestep, batch = ["make_experience_start", "make_experience_end"], ["learn_batch_start", "learn_batch_end"]

    def step(batches):
        return [
            *(c for e in (0, 1) for c in (f"learn_epoch_start{e}", *batch * batches, f"learn_epoch_end{e}")),
            "step_end",
        ]

    first = ["episode_start0", *timestep * 2, "episode_end0"]
    second = ["episode_start1", *timestep, *step(2), *timestep, *step(1), "episode_end1"]
    assert calls == ["fit_start", *first, *second, "fit_end"]


def test_save_checkpoint_counts_episodes_and_a_resume_draws_the_buffer_again(tmp_path):
    length = {"num_episodes": 5, "max_timesteps": 2, "update_timesteps": 3}
    whole, fit = in_episodes(callbacks=[SaveCheckpoint(tmp_path, 2)])
    fit(**length)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-1", "step-2"]
    resumed, fit = in_episodes()
    fit(**length, resume_from=tmp_path)
    assert toy.same_bits(toy.weights_of(resumed), toy.weights_of(whole))


def test_save_checkpoint_refuses_another_trainers_objects(tmp_path):
    other, _ = ppo()
    with pytest.raises(CoachError, match="other objects than the trainer"):
        ppo(callbacks=[SaveCheckpoint(tmp_path, 1, None, other.actor)])[1]()


def test_metrics_go_to_the_file_to_tensorboard_and_to_the_terminal(tmp_path, capsys):
    class Extra(Callback):
        def on_step_end(self, metrics):
            metrics["mine"] = 7 * metrics["step"]

    ppo(output=str(tmp_path), max_steps=2, progress=True, callbacks=[Extra()])[1](eval_data=[[5, 6]])
    lines = toy.logged(tmp_path)
    assert [(line["step"], line["mine"]) for line in lines] == [(1, 7), (2, 14)]
    assert {"loss", "grad_norm", "lr", "tokens", "reward", "kl"} <= lines[0].keys()
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars
    assert [event.value for event in scalars("reward")] == pytest.approx([line["reward"] for line in lines])
    assert [event.step for event in scalars("eval_reward")] == [0, 2]
    assert [(row["step"], row["prompt"]) for row in toy.logged(tmp_path, "samples.jsonl")] == [(0, [5, 6]), (2, [5, 6])]
    assert f"step 2/2: loss {lines[1]['loss']:.4g}" in capsys.readouterr().err


def test_the_performance_evaluator_counts_samples_and_operations(monkeypatch):
    clock, recorder = iter(range(1000)), toy.Recorder()
    evaluator = PerformanceEvaluator(ignore_episodes=1)
    monkeypatch.setattr(evaluator, "_now", lambda: next(clock))
    trainer, fit = ppo(max_steps=2, callbacks=[evaluator, recorder])
    fit()
    actor, critic = (sum(p.numel() for p in trainer.models[role].parameters()) for role in ("actor", "critic"))
    tokens = int(recorder.experiences[1].attention_mask.sum())
    assert evaluator.results.pop("peak_memory_gib") > 0.05
    assert evaluator.results == pytest.approx(
        {
            "experience_samples_per_second": 4,
            "experience_tflops": tokens * 2 * (actor + actor + critic + actor) / 1e12,
            "learning_samples_per_second": 2,
            "learning_tflops": tokens * 6 * (actor + critic) / 2 / 1e12,
            "samples_per_second": 4 / 3,
        },
        abs=0,
        rel=1e-9,
    )


def test_save_checkpoint_refuses_a_folder_in_which_another_run_is_ahead(tmp_path):
    for _ in range(2):  # the same run may repeat itself
        ppo(max_steps=2, callbacks=[SaveCheckpoint(tmp_path, 1)])[1]()
    trainer, fit = ppo(max_steps=1, kl_coef=0.5, callbacks=[SaveCheckpoint(tmp_path, 1)])
    with pytest.raises(CoachError, match="step-2 is from another run, which differs in kl_coef"):
        fit()
    assert trainer.step == 0


def test_a_request_to_stop_lets_the_step_finish():
    class Stop(Callback):
        def on_make_experience_end(self, experience):
            self.trainer.request_stop()

    trainer, fit = in_episodes(callbacks=[Stop(), recorder := toy.Recorder()])
    fit(num_episodes=9, max_timesteps=1, update_timesteps=3)
    assert (trainer.step, len(recorder.experiences)) == (1, 3)
