# `make demo` and `make test` need only Python 3.11+ and make. Everything lands in .venv.
PYTHON ?= python3
BIN := .venv/bin
FOR_DEMO := .venv/.installed-demo
INSTALLED := .venv/.installed
WITH_VLLM := .venv/.installed-vllm
CLIENTS := .venv/clients
QWEN_TTS := .venv/qwen-tts
QWEN_TTS_NEEDS := tests/support/qwen_tts_reference/requirements
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iprotos protos/stagemesh/v1/*.proto
DEMO_NEEDS := -e '.[models,talk]'
TESTS_NEED := -e '.[diffusion,models,otel,talk]' --group dev
INSTALL := $(BIN)/uv pip install --python $(BIN)/python -c constraints.txt
# With no NVIDIA driver, torch's CPU build spares gigabytes of CUDA. Not every network reaches it.
ifeq ($(shell command -v nvidia-smi),)
install = $(INSTALL) --torch-backend=cpu $(1) || { echo "No CPU build of torch; taking the usual one."; $(INSTALL) $(1); }
else
install = $(INSTALL) $(1)
endif
# uv compiles nothing, and without a cache every worker would compile torch again as it starts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint format protos constraints

demo: $(FOR_DEMO)
	$(BIN)/stagemesh run voice --audio examples/question.wav --out out

test: $(WITH_VLLM) $(CLIENTS)/.installed $(QWEN_TTS)/.installed lint
	$(PYTEST)

# Needs no vLLM and no weights. tests/conftest.py says which tests are slow.
quick: lint
	$(PYTEST) -m "not slow"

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

.PHONY: check-protos release-protos peers

check-protos:
	buf lint
	buf breaking --against protos/released.binpb

# At a release. From then on check-protos refuses whatever would break a client of it.
release-protos:
	buf build --exclude-source-info --output protos/released.binpb

# For `python -m benchmarks.relay`.
peers: $(INSTALLED)
	benchmarks/relay/install_peers.sh

.PHONY: vllm-bundle

# For tests/support/vllm_gpu/run, on a GPU machine that cannot install vLLM.
BUNDLE ?= ../vllm-bundle
vllm-bundle: $(WITH_VLLM)
	$(BIN)/python tests/support/vllm_gpu/bundle.py $(BUNDLE)

.PHONY: test-voice-image test-rollout

# Builds an image of several gigabytes, and runs the root's compose file.
test-voice-image: $(INSTALLED)
	STAGEMESH_TEST_VOICE_IMAGE=1 $(BIN)/pytest tests/deploy/test_compose.py -k voice -rP

# Upgrades a mesh twice on a Kubernetes of its own. It needs root, and .ci/install-cluster-tools.
TOOLS := $(HOME)/.cache/stagemesh/cluster-tools
test-rollout: export STAGEMESH_TEST_TOOLS ?= $(TOOLS)/bin
test-rollout: export DOCKER_CONFIG ?= $(TOOLS)/docker
test-rollout: $(INSTALLED)
	STAGEMESH_TEST_ROLLOUT=1 $(BIN)/pytest tests/deploy/test_rollout.py -rP

constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --quiet \
		--python-version 3.11 --no-header --no-annotate --output-file constraints.txt
	$(BIN)/uv pip compile tests/clients/requirements.in --quiet \
		--python-version 3.11 --no-header --no-annotate --output-file tests/clients/requirements.txt
	$(BIN)/uv pip compile $(QWEN_TTS_NEEDS).in --quiet \
		--python-version 3.11 --no-header --no-annotate --output-file $(QWEN_TTS_NEEDS).txt

$(BIN)/uv:
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

$(FOR_DEMO): $(BIN)/uv pyproject.toml constraints.txt
	$(call install,$(DEMO_NEEDS))
	touch $@

$(INSTALLED): $(BIN)/uv pyproject.toml constraints.txt
	$(call install,$(TESTS_NEED))
	touch $(FOR_DEMO) $@

# Several gigabytes, so only the tests ask for it. It is built against torch's usual build.
$(WITH_VLLM): $(INSTALLED)
	$(INSTALL) -e '.[vllm]' --reinstall-package torch --reinstall-package torchvision
	touch $@

# Other people's clients, for tests/clients. Pipecat needs an older protobuf than ours.
$(CLIENTS)/.installed: $(BIN)/uv tests/clients/requirements.txt
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(CLIENTS)
	$(BIN)/uv pip install --python $(CLIENTS)/bin/python -r tests/clients/requirements.txt
	touch $@

# Qwen3-TTS's reference. It borrows our torch, and goes without its demo's web server.
$(QWEN_TTS)/.installed: $(WITH_VLLM) $(QWEN_TTS_NEEDS).txt
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(QWEN_TTS)
	$(BIN)/uv pip install --python $(QWEN_TTS)/bin/python --no-deps qwen-tts==0.1.1 -r $(QWEN_TTS_NEEDS).txt
	echo $(CURDIR)/.venv/lib/python*/site-packages > $$(echo $(QWEN_TTS)/lib/python*/site-packages)/borrowed.pth
	touch $@
