# `make demo` and `make test` set everything up in VENV the first time.
# These are set on the command line only: clusters often export a DATA of their own.
VENV = .venv
DATA =
FLAGS =
PYTHON_VERSION =
BIN = $(VENV)/bin
BUILT = $(VENV)/.te-backend-built

.PHONY: demo test lint
demo: $(BUILT)
	@$(BIN)/python examples/demo.py $(DATA) $(FLAGS)

test: $(BUILT)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --maxprocesses 8 $(FLAGS)

lint: $(BUILT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find csrc -type f)

$(BIN)/python:
	python=$$(sh tools/find-python $(PYTHON_VERSION)) && "$$python" -m venv $(VENV)

$(BUILT): pyproject.toml setup.py te_backend_startup.pth $(wildcard tools/*.py) $(shell find csrc -type f) | $(BIN)/python
	@echo "Installing torch and Megatron, and compiling the kernels. This takes several minutes."
	$(BIN)/python -m pip install --constraint tools/tested-versions.txt --editable '.[dev]'
	touch $@
