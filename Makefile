PYTHON ?= python3
DEVICE ?= cpu
CONFIG ?= configs/text.yaml
RUN := .venv/bin/python -m

.PHONY: demo test test-hub lint bench

demo: .venv/examples.installed
	$(RUN) examples.tagger --config $(CONFIG) $(ARGS)

# One thread for each worker, or the workers and the ranks that they start fight over the cores.
test: .venv/examples.installed .venv/dev.installed
	OMP_NUM_THREADS=1 $(RUN) pytest -q -n auto --maxprocesses 8 --device $(DEVICE) $(ARGS)

test-hub: .venv/dev.installed .venv/hub.installed
	$(RUN) pytest -q -m hub tests/test_hub.py

lint: .venv/examples.installed .venv/dev.installed
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

# The profiler, which measures memory, would log two lines for each measurement.
bench: .venv/examples.installed
	KINETO_LOG_LEVEL=6 $(RUN) benchmarks --device $(DEVICE) $(ARGS)

# torch goes in first, so that no other package picks its version.
.venv/torch.installed:
	$(PYTHON) -m venv .venv
	$(RUN) pip install --quiet torch==2.13.0
	touch $@

.venv/%.installed: pyproject.toml .venv/torch.installed
	$(RUN) pip install --quiet --editable ".[$*]"
	touch $@
