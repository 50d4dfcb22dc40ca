PYTHON ?= python3
BIN := .venv/bin
PACKAGES := audit cache canonical cli compat core kernels legacy routing

.PHONY: demo test lint types

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/.installed
	rm -rf build/demo
	$(BIN)/infinishim run --ledger build/demo/ledger examples/generate.py --index-dtype int64
	$(BIN)/infinishim audit examples/generate.py --ledger build/demo/ledger --target fa2 --format html --output build/demo/audit.html

test: .venv/.installed
	$(BIN)/pytest -n auto --maxprocesses 8

lint: .venv/.installed types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/tree && ../../$(BIN)/lint-imports --no-cache --config ../../pyproject.toml

# The folders install as infinishim.<folder>, so the checkers look at a copy laid out that way.
types: .venv/.installed
	rm -rf build/tree/infinishim && mkdir -p build/tree/infinishim
	cp -RLp $(PACKAGES) build/tree/infinishim
	touch build/tree/infinishim/__init__.py build/tree/infinishim/kernels/__init__.py
	cd build/tree && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p infinishim
