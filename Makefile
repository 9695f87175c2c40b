PYTHON ?= python3
PIP = .venv/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo install test lint site bench

demo: .venv/.installed
	@.venv/bin/runyard demo

install: .venv/.installed

test: .venv/.installed-dev
	@.venv/bin/python -m compileall -q src  # the tests start runyard thousands of times
	.venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(if $(SLOW),--slow)

lint: site
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports
	.venv/bin/mypy

site: .venv/.installed-dev
	.venv/bin/mkdocs build

bench: .venv/.installed-bench
	.venv/bin/python -m bench

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	@echo "Installing runyard into .venv; PyTorch takes a while."
	$(PIP) --editable .
	@touch $@

.venv/.installed-%: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(PIP) --editable '.[$*]'
	@touch $@ .venv/.installed
