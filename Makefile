PYTHON ?= python3
STRATEGY ?= colossalai_gemini
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --quiet
READY := .venv/.ready
DEV_READY := .venv/.dev-ready
# ColossalAI 0.5.0 pins an older torch and transformers, but runs without them, so it is kept apart.
NEWER_COLOSSALAI := .venv/colossalai-0.5.0
TEXTWORLD := .venv/.textworld-ready
# Later releases of TRL have no PPO.
OLDER_TRL := .venv/trl-1.12.0
# Exports must open in the release that most bases were written for. It shares torch with the rest.
OLDER_TRANSFORMERS := .venv/transformers-4.57
# The paged attention kernel is run in Triton's interpreter and built for an H100. torch's CPU build wants no Triton.
TRITON := .venv/triton-3.6
# vLLM pins versions of its own, so it gets an environment of its own.
VLLM := .venv/vllm
# Two ranks, unless they would have to share one GPU.
RANKS ?= $(shell $(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")
HAS_PACKAGES := import importlib.util, sys; \
	sys.exit(not all(map(importlib.util.find_spec, "torch transformers jsonargparse loralib psutil pytest".split())))

.PHONY: bench demo test test-gpu test-integrations test-slow test-slurm test-vllm lint browser

demo: $(READY)
	$(BIN)/torchrun --standalone --local_addr 127.0.0.1 --nproc_per_node $(RANKS) \
		examples/train_ppo.py --strategy $(STRATEGY) --output runs/demo

# A file's tests stay with one worker, since they share their launches and fixtures.
test: lint browser $(NEWER_COLOSSALAI) $(TEXTWORLD) $(TRITON)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10

# ALFWorld's planner takes minutes to compile, so its few tests run only here.
test-slow: $(DEV_READY) $(NEWER_COLOSSALAI) $(TEXTWORLD) $(OLDER_TRANSFORMERS)
	$(INSTALL) --no-deps fast-downward-textworld==20.6.4
	$(BIN)/pytest tests/environments/test_textworld.py
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadfile --durations 10

# A machine with a GPU often has no network, so this takes the Python that is there if that has the packages.
test-gpu:
	@python='$(PYTHON)'; $(PYTHON) -c '$(HAS_PACKAGES)' || { $(MAKE) $(DEV_READY) && python=$(BIN)/python; } && \
	set -f && exec $$python -m tests.gpu $(CHECKS)

# The daemons run in a network namespace of their own.
test-slurm: $(DEV_READY)
	@command -v slurmctld >/dev/null && [ "$$(id -u)" = 0 ] || \
		{ echo "run as root, after: apt-get install slurmctld slurmd slurm-client munge iproute2"; exit 1; }
	$(BIN)/pytest -m slow tests/test_slurm.py

test-integrations: $(DEV_READY)
	$(INSTALL) --requirement requirements-integrations.txt
	$(BIN)/pytest -m "" tests/test_integrations.py

test-vllm: $(VLLM)/.ready
	$(VLLM)/bin/python -m pytest -m slow tests/vllm --durations 10

bench: $(DEV_READY) $(OLDER_TRL)
	$(BIN)/python -m benchmarks.against_trl $(BENCH)

lint: $(DEV_READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The report is tested in headless Chromium. Without apt, install one of these yourself.
browser:
	@for name in chromium-headless-shell chromium chromium-browser google-chrome; do command -v $$name >/dev/null && exit; done; \
	sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); set -x; \
	$$sudo apt-get update -qq && $$sudo apt-get install -y -qq --no-install-recommends chromium-headless-shell >/dev/null

$(BIN)/python:
	$(PYTHON) -m venv .venv

# torch goes first, so that no other package picks a release for it.
$(READY): requirements.txt setup.py | $(BIN)/python
	$(INSTALL) $$(grep '^torch==' requirements.txt)
	$(INSTALL) --requirement requirements.txt --editable .
	touch $@

$(DEV_READY): $(READY) requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	touch $@

$(NEWER_COLOSSALAI): | $(READY)
	$(INSTALL) --no-deps --target $@ colossalai==0.5.0

$(TRITON): | $(READY)
	$(INSTALL) --no-deps --target $@ triton==3.6.0

$(OLDER_TRL): | $(READY)
	$(INSTALL) --no-deps --target $@ trl==1.12.0

$(OLDER_TRANSFORMERS): | $(READY)
	$(INSTALL) --no-deps --target $@ transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.0

# vLLM's wheel asks for CUDA's libraries, which its engine does without under the tests' plugin.
$(VLLM)/.ready: requirements.txt tests/vllm/requirements.py | $(BIN)/python
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet $$(grep '^torch==' requirements.txt)
	$(VLLM)/bin/pip install --quiet --no-deps vllm==0.36.0 --editable . --editable tests/vllm/plugin
	{ $(VLLM)/bin/python tests/vllm/requirements.py; grep -hv '^torch\|^numpy\|^colossalai' requirements.txt; \
		grep '^pytest' requirements-dev.txt; } >$(VLLM)/requirements.txt
	$(VLLM)/bin/pip install --quiet --requirement $(VLLM)/requirements.txt
	$(VLLM)/bin/pip uninstall --quiet --yes triton
	touch $@

# jericho compiles C, in half the time without optimization.
$(TEXTWORLD): requirements-textworld.txt | $(BIN)/python
	MAKEFLAGS='OPTS=-O0\ -fPIC' $(INSTALL) --no-deps --requirement $<
	touch $@
