"""One rank downloads for each cache, and the others wait for as long as that takes."""

import hashlib
import json
import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants

from coach import watchdog
from coach.data.inputs import Source
from coach.downloads import downloading
from tests import launch
from tests.tiny import tiny_model, tiny_tokenizer

FORK, COMMIT = multiprocessing.get_context("fork"), "c" * 40


@pytest.fixture
def as_ranks(monkeypatch, tmp_path):
    """Runs a function in three processes at once, and gives their exit codes."""
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")

    def run(function):
        barrier = FORK.Barrier(3)
        ranks = [FORK.Process(target=lambda: (barrier.wait(), function()), daemon=True) for _ in range(3)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
        return sorted(rank.exitcode for rank in ranks)

    return run


@pytest.mark.parametrize("killed", [False, True])
def test_one_rank_downloads_a_dataset_and_another_takes_over_if_it_is_killed(as_ranks, tmp_path, monkeypatch, killed):
    log, cached = tmp_path / "log", tmp_path / "cached"

    def load_dataset(*_, **__):
        assert watchdog.is_at_work()
        if not cached.exists():
            with log.open("a") as file:
                file.write("x")
            time.sleep(0.3)
            if killed and log.read_text() == "x":
                os.kill(os.getpid(), signal.SIGKILL)
            cached.touch()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert as_ranks(Source("owner/rows").locate) == [-signal.SIGKILL * killed, 0, 0]
    assert log.read_text() == "x" * (1 + killed)


@pytest.mark.usefixtures("as_ranks")
def test_a_later_run_asks_the_hub_again_and_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    for cache in (None, None, tmp_path / "file"):
        with downloading("owner/tiny", "config.json", cache=cache) as fetched:
            assert fetched is False


@contextmanager
def mock_hub(folder, delay):
    """Serves `folder` as every model. Gives its address, and the count of each request."""
    requests, names = Counter(), sorted(path.name for path in folder.iterdir())

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            requests[self.command, name] += 1
            if "/resolve/" in self.path:
                body = (folder / name).read_bytes() if name in names else None
            elif "/tree/" in self.path:
                files = [{"type": "file", "path": n, "size": (folder / n).stat().st_size, "oid": "0"} for n in names]
                body = json.dumps(files).encode() if name in ("main", COMMIT) else None
            else:
                siblings = [{"rfilename": name} for name in names]
                body = json.dumps({"id": "owner/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            if self.command == "GET" and name.startswith("model-00001"):
                time.sleep(delay)
            self.send_response(404 if body is None else 200)
            own = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": hashlib.sha1(body).hexdigest()}
            for header, value in (own | {"X-Repo-Commit": COMMIT, "Content-Length": len(body or b"")}).items():
                self.send_header(header, str(value))
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.mark.slow
def test_each_host_downloads_a_model_once_and_a_slow_one_outlasts_the_timeout(tmp_path):
    tiny_model("gpt2").save_pretrained(model := tmp_path / "model", max_shard_size="20KB")
    tiny_tokenizer().save_pretrained(model)
    with mock_hub(model, delay=2) as (fast, shared), mock_hub(model, delay=45) as (slow, alone):
        command = launch.torchrun(3, Path(__file__).with_name("hub_script.py"), tmp_path, 20, fast, slow)
        status, output = launch.run(command, env=launch.environment(fresh=True, HF_HUB_DOWNLOAD_TIMEOUT="100"))
    assert status == 0, output
    shards = [path.name for path in model.glob("model-*")]
    assert len(shards) > 1
    for name in (*shards, "config.json", "tokenizer.json"):
        assert (shared["GET", name], alone["GET", name]) == (1, 1), name
    assert shared.total() < 2 * alone.total()
