PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: serve test lint benchmark

serve: .venv/product  ## Serve the example on 127.0.0.1:8080; ARGS adds options
	$(BIN)/symserve serve --config configs/symserve.yaml $(ARGS)

test: .venv/tools
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/product
	$(BIN)/python -m benchmarks $(ARGS)

.venv/product: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Symserve needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/tools: .venv/product
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@
