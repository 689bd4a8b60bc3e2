PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow test-gpu lint docs

run: .venv/.run  ## the demo
	$(BIN)/hyperprune run demo

test: .venv/.test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/.test  ## the tests that start Slurm, a server or a browser, or take minutes
	$(BIN)/pytest -m slow

# It installs nothing, so that it runs on the PyTorch that the machine has: see docs/gpu.md.
test-gpu:  ## tests/gpu on a real GPU, with a figure for throughput
	PYTHONPATH="pipeline$${PYTHONPATH:+:$$PYTHONPATH}" $(firstword $(wildcard $(BIN)/python) $(PYTHON)) \
		-m pytest tests/gpu --real-gpu -m '' --durations 5

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow/rules

docs: .venv/.run  ## the table of settings
	$(BIN)/python -m hyperprune.config.reference docs/config.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[test]'
	touch $@ .venv/.run

.venv/.lint: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[test,lint]'
	touch $@ .venv/.test .venv/.run
