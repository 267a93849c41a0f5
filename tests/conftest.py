import gc
import os

import pytest

# torch is imported inside the functions: pytest's workers start only after their parent has read this file.


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_collection_finish():
    import torch

    torch.set_num_threads(1)  # as under torchrun; tiny models gain nothing from more
    gc.freeze()  # or each full collection walks all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["COACH_CACHE"] = str(tmp_path_factory.mktemp("coach-cache"))


@pytest.fixture(scope="session", autouse=True)
def _no_pause_before_retries():
    from coach.rewards import base

    base.PAUSES = (0,)


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    from tests.launch import Launches

    own = tmp_path_factory.getbasetemp()
    return Launches(own.parent if "PYTEST_XDIST_WORKER" in os.environ else own)


@pytest.fixture(scope="session")
def tokenizer():
    from tests.tiny import tiny_tokenizer

    return tiny_tokenizer()


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    from tests.tiny import tiny_folder

    return tiny_folder(tmp_path_factory.mktemp("gpt2"))
