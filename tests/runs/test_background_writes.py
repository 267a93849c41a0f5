"""Checkpoints that are written while training goes on, in one process."""

import errno
import hashlib
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from coach import CoachError
from coach.callbacks import Callback, SaveCheckpoint
from coach.runs import checkpoint
from coach.strategies import buffered_files, checkpoint_writer
from coach.strategies.buffered_files import Buffer, BufferedFiles
from coach.strategies.world import World
from tests import toy
from tests.runs.test_resume import run, steps_in


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Disk:
    """Writes wait until it is `ready`, and fail while it is `full`."""

    def __init__(self, monkeypatch):
        self.ready, self.full, write = threading.Event(), False, buffered_files._write_all
        self.ready.set()

        def checked(file, data):
            assert self.ready.wait(60)
            if self.full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write(file, data)

        monkeypatch.setattr(buffered_files, "_write_all", checked)

    def ready_soon(self):
        threading.Timer(0.1, self.ready.set).start()


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


class AtStepEnd(Callback):
    def __init__(self, actions):
        self._actions = actions

    def on_step_end(self, metrics):
        self._actions.get(metrics["step"], lambda: None)()


def tensors(folder, step):
    path = checkpoint.path_of(folder / "checkpoints", step)
    assert not (manifest := checkpoint.Manifest.read(path)).damaged(path, manifest.checksums)
    return load_file(path / "actor-0.safetensors")


def test_training_goes_on_and_changes_nothing_in_the_checkpoint_and_the_older_one_goes_last(tmp_path, disk):
    class Counter(Callback):
        def on_fit_start(self):
            self.state = {"steps": []}

        def on_step_end(self, metrics):
            self.state["steps"].append(metrics["step"])

        def state_dict(self):
            return self.state

    def stall():
        until(lambda: steps_in(folder) == [2])
        disk.ready.clear()

    def look():
        assert steps_in(folder) == [2]
        disk.ready.set()
        until(lambda: steps_in(folder) == [4])  # in the middle of a step
        seen.extend([tensors(folder, 4), checkpoint.Manifest.read(folder / "checkpoints/step-4").state])

    folder, seen = tmp_path / "run", []
    run("sft", tmp_path / "four", max_steps=4)
    run(
        "sft",
        folder,
        max_steps=5,
        save_steps=2,
        keep_checkpoints=1,
        callbacks=[Counter(), AtStepEnd({4: stall, 5: look})],
    )
    assert toy.same_bits(seen[0], tensors(tmp_path / "four", 4))
    assert (seen[1]["position"]["step"], seen[1]["callbacks"]) == (4, {"Counter.0": {"steps": [1, 2, 3, 4]}})


@pytest.mark.parametrize("available", [0, 10 * 4096, 2**40])
def test_the_buffer_is_bounded_and_used_again_and_nothing_is_read_back(tmp_path, monkeypatch, available):
    run("sft", tmp_path / "roomy", max_steps=3)
    blocks, allocate = [], buffered_files._mapped_block
    with monkeypatch.context() as patch:
        patch.setattr(buffered_files, "BLOCK_BYTES", 4096)
        patch.setattr(buffered_files, "available_host_bytes", lambda: available - 4096 * len(blocks))
        patch.setattr(buffered_files, "_bytes_below_peak", lambda: 0)
        patch.setattr(buffered_files, "_mapped_block", lambda: blocks.append(allocate()) or blocks[-1])
        patch.setattr(checkpoint, "checksum", None)
        run("sft", tmp_path / "run", max_steps=3, save_steps=1)
    size = (tmp_path / "run/checkpoints/step-3/actor-0.safetensors").stat().st_size
    assert len(blocks) == {0: 2, 10 * 4096: 5, 2**40: -(-size // 4096)}[available]
    assert toy.same_bits(tensors(tmp_path / "run", 3), tensors(tmp_path / "roomy", 3))


def test_memory_that_the_next_step_needs_back_is_not_taken(monkeypatch):
    monkeypatch.setattr(buffered_files, "available_host_bytes", lambda: 100 * buffered_files.BLOCK_BYTES)
    monkeypatch.setattr(buffered_files, "_bytes_below_peak", lambda: 80 * buffered_files.BLOCK_BYTES)
    (buffer := Buffer(pinned=False)).fit(World.alone(), trains_on_host=True)
    assert buffer.limit == 10


@pytest.mark.parametrize("ending", ["request", "signal", "error", "last step"])
def test_every_ending_waits_for_the_write(tmp_path, disk, ending):
    def end():
        disk.ready_soon()
        if ending == "request":
            actions.trainer.request_stop()
        elif ending == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        elif ending == "error":
            raise KeyError("mine")

    class Last(Callback):
        def on_fit_end(self):
            assert steps_in(tmp_path) == [2, 3]

    actions = AtStepEnd({2: disk.ready.clear, 3: end})
    try:
        run("sft", tmp_path, max_steps=3 if ending == "last step" else 9, save_steps=2, callbacks=[actions, Last()])
    except (SystemExit, KeyError):
        assert ending in ("signal", "error")
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-2", "step-3"]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("coach-write", "coach-hash"))]


def test_a_run_without_a_folder_waits_for_its_callbacks_checkpoint(tmp_path, disk):
    callbacks = [SaveCheckpoint(tmp_path, 2), AtStepEnd({2: disk.ready.clear, 3: disk.ready_soon})]
    toy.toy_run("sft", toy.strategy_named("naive"), max_steps=3, callbacks=callbacks)[1]()
    assert list(checkpoint.find(tmp_path)) == [2]


def test_a_checkpoint_that_a_callback_asks_for_is_there_in_the_next_step(tmp_path, disk):
    def ask():
        disk.ready.clear()
        disk.ready_soon()
        actions.trainer.request_checkpoint()

    seen = []
    actions = AtStepEnd({1: ask, 2: lambda: seen.extend(steps_in(tmp_path))})
    run("sft", tmp_path, max_steps=2, callbacks=[actions])
    assert seen == [1]


@pytest.mark.parametrize("stays_full", [True, False])
def test_a_failed_write_stops_the_run_after_the_step_and_removes_nothing(tmp_path, disk, capsys, stays_full):
    def fill():
        until(lambda: steps_in(tmp_path) == [3])
        disk.full = True
        disk.ready.clear()

    def notice():
        disk.ready.set()
        until(actions.trainer.lifecycle.store.write_has_ended)
        disk.full = stays_full

    actions = AtStepEnd({6: fill, 7: notice})
    with pytest.raises(CoachError, match=r"cannot write .*step-6: .*No space left on device. Free some space"):
        run("sft", tmp_path, max_steps=20, save_steps=3, keep_checkpoints=1, callbacks=[actions])
    left = ["step-3"] if stays_full else ["step-3", "step-7"]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == left
    assert f"after step 7. Its latest checkpoint is that of step {left[-1][-1]}" in capsys.readouterr().err
    disk.full = False
    run("sft", tmp_path, max_steps=8)
    assert [row["step"] for row in toy.logged(tmp_path)] == list(range(1, 9))


def test_a_second_ctrl_c_drops_the_write_and_leaves_the_checkpoint_before(tmp_path, disk, monkeypatch):
    def stall():
        until(lambda: steps_in(tmp_path) == [2])
        disk.ready.clear()

    def press_twice():
        monkeypatch.setattr(BufferedFiles, "close", lambda written: (disk.ready_soon(), close(written)))
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    close = BufferedFiles.close
    with pytest.raises(KeyboardInterrupt):
        run("sft", tmp_path, max_steps=9, save_steps=2, callbacks=[AtStepEnd({4: stall, 5: press_twice})])
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-2"]


@pytest.mark.parametrize("living", [1, 2])
def test_after_a_failure_rank_0_publishes_only_if_the_other_rank_had_written(tmp_path, monkeypatch, living):
    store, committed, path = dist.HashStore(), [], tmp_path / "step-1"
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)
    monkeypatch.setattr(checkpoint_writer, "_GRACE_SECONDS", 0.05)
    for rank in reversed(range(living)):
        write = checkpoint_writer._Write(path, World(rank, 2, torch.device("cpu")), Buffer(pinned=False))
        write.files.create(tmp_path / str(rank))
        write.finish("token", committed.append)
        published = write.settle()
        write.close()
    empty = hashlib.sha256().hexdigest()
    assert (published, committed) == ((True, [{"0": empty, "1": empty}]) if living == 2 else (False, []))


def test_memory_that_cannot_be_pinned_is_used_as_it_is(monkeypatch, caplog):
    monkeypatch.setattr(torch, "empty", mock.Mock(side_effect=RuntimeError("out of memory")))
    buffer = Buffer(pinned=True)
    assert [len(buffer.block(index)) for index in (0, 1)] == [buffered_files.BLOCK_BYTES] * 2
    assert caplog.text.count("no more memory can be pinned") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [2, 8])
def test_a_gpus_tensor_is_copied_through_pinned_blocks(tmp_path, limit):
    buffer, values = Buffer(pinned=True), torch.rand(buffered_files.BLOCK_BYTES + 3, device="cuda")
    buffer.limit, expected = limit, values.cpu().numpy().tobytes()
    written = BufferedFiles(buffer)
    written.create(tmp_path / "file")
    written.append(values)
    values.zero_()
    assert written.finish().result() == {"file": hashlib.sha256(expected).hexdigest()}
    written.close()
    assert (tmp_path / "file").read_bytes() == expected
    assert buffer.block(0).is_pinned()
    buffer.shrink(0)
