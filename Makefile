PYTHON ?= python3
# The release that the tests and benchmarks were run with. Any from 2.11 will do, except for FSDP2.
TORCH ?= torch==2.13.0
WERROR ?= OFF

bin := .venv/bin
# Python compiles and keeps only the modules that are imported, a fraction of those installed.
unexport PYTHONDONTWRITEBYTECODE
pip_install := $(bin)/pip install --quiet --no-compile
install := $(pip_install) --config-settings=cmake.define.STOKER_WERROR=$(WERROR) --editable
built_from := pyproject.toml CMakeLists.txt $(shell find csrc -name '*.[ch]')

.PHONY: demo test lint format

demo: .venv/installed
	$(bin)/stoker train nnue-demo --restart

test: .venv/installed-dev
	$(bin)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(ARGS)

lint: .venv/installed-dev
	$(bin)/ruff check
	$(bin)/ruff format --check
	$(bin)/mypy
	$(bin)/lint-imports

format: .venv/installed-dev
	$(bin)/ruff check --fix
	$(bin)/ruff format
	clang-format -i $$(git ls-files '*.[ch]')

.venv/has-torch:
	$(PYTHON) -m venv .venv
	$(pip_install) '$(TORCH)'
	@touch $@

.venv/installed: .venv/has-torch $(built_from)
	$(install) .
	@touch $@

.venv/installed-dev: .venv/has-torch $(built_from)
	$(install) '.[dev]'
	@touch $@ .venv/installed
