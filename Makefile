# Each target makes its own virtual environment on first use.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
JOB ?= configs/tiny.yaml
TESTS ?= tests

.PHONY: train test lint

train: $(VENV)/megatron.installed
	$(VENV)/bin/moe-fp8 train $(JOB) $(ARGS)

test: $(VENV)/dev.installed
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal $(TESTS)

lint: $(VENV)/dev.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy -p moe_fp8
	$(VENV)/bin/mypy scripts

# Where Python already has a torch, as in a container, the environment uses that one.
$(VENV)/bin/python:
	$(PYTHON) -m venv $$($(PYTHON) -c "import torch" 2>/dev/null && echo --system-site-packages) $(VENV)

$(VENV)/%.installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
