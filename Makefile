PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP_INSTALL ?= $(BIN)/python -m pip install
INSTALLED := .venv/.installed
DEMO := runs/demo

.PHONY: install demo test lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/heatbox fit --config cam/scenes --run_dir $(DEMO)
	$(BIN)/heatbox test --run_dir $(DEMO)
	@echo "Open $(DEMO)/pictures/test.jpg: predicted boxes are red, ground-truth boxes are green."

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
