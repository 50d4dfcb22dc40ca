PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/.installed
	rm -rf build/demo
	$(BIN)/infinishim run --ledger build/demo/ledger examples/generate.py --index-dtype int64
	$(BIN)/infinishim audit examples/generate.py --ledger build/demo/ledger --target fa2 --format html --output build/demo/audit.html
	$(BIN)/python examples/engine/demo.py build/demo/engine

test: .venv/.installed
	$(BIN)/pytest -n auto --maxprocesses 8

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports
