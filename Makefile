# `make demo` and `make test` need only Python 3.11+ and make. Everything lands in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iprotos protos/stagemesh/v1/*.proto

.PHONY: demo test lint format protos constraints

demo: $(INSTALLED)
	$(BIN)/stagemesh run voice --audio examples/question.wav --out out

test: lint
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

protos: $(INSTALLED)
	$(PROTOC) --python_out=core --pyi_out=core --grpc_python_out=core

# vLLM takes part in the resolution, so that it can always be installed beside the rest.
constraints: $(BIN)/uv
	echo vllm==0.32.0 | $(BIN)/uv pip compile - pyproject.toml --all-extras --group dev --quiet \
		--python-version 3.11 --no-header --no-annotate --output-file constraints.txt

$(BIN)/uv:
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

$(INSTALLED): $(BIN)/uv pyproject.toml constraints.txt
	$(BIN)/uv pip install --python $(BIN)/python -c constraints.txt -e '.[models]' --group dev
	touch $@
