MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CLIENTS ?= $(VENV)/clients
AGENTS ?= $(VENV)/agents
VLLM_VENV ?= $(VENV)/vllm
BUILD_VLLM ?= ../shared/vllm-on-cpu
TOOLS ?= .tools
LOOP := $(addprefix common/afmesh/transport/,libloop.so libmerging.so)
READY := $(VENV)/.installed $(LOOP)
C_FILES := $(wildcard common/afmesh/transport/csrc/* tests/loop/*.[ch] tests/benchmarks/*.c)
VLLM_TESTS ?= $(patsubst %,tests/integration/test_%.py,openai grpc sampling structured parameters neighbours folders stalls) \
	tests/vllm_engine/check_*.py
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iprotos --plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy \
	--plugin=protoc-gen-mypy_grpc=$(BIN)/protoc-gen-mypy_grpc --python_out=$(1) --grpc_python_out=$(1) \
	--mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) protos/afmesh/v1/*.proto

.PHONY: serve test test-unit test-vllm benchmark lint format stubs check-stubs check-install check-clients check-agents check-compose check-helm

serve: $(READY)
	@exec $(BIN)/afmesh serve $(MODEL) $(ARGS)

# A file's tests share meshes, so each file stays in one process. tests/conftest.py orders the files.
test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-unit: $(READY)
	$(BIN)/pytest tests/unit $(ARGS)

# In an environment of its own, because vLLM pins another torch.
test-vllm: $(VLLM_VENV)/.installed $(LOOP)
	$(VLLM_VENV)/bin/pytest --engine vllm $(VLLM_TESTS) $(ARGS)

benchmark: $(READY)
	@PYTHONPATH=$(abspath tests)$${PYTHONPATH:+:$$PYTHONPATH} exec $(BIN)/python -m benchmarks $(ARGS)

lint: $(READY) check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/python hatch_build.py lint

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(C_FILES)

stubs: $(READY)
	$(call PROTOC,protos)

check-stubs: $(READY)
	@fresh=$$(mktemp -d) && trap 'rm -rf $$fresh' EXIT && $(call PROTOC,$$fresh) && \
	diff -r -x '*.proto' -x __pycache__ -x __init__.py $$fresh/afmesh/v1 protos/afmesh/v1 || \
	{ echo "The committed stubs do not match the protos: run 'make stubs'."; exit 1; }

check-install: $(READY)
	$(BIN)/pytest tests/deploy/check_install.py

# Other projects' clients, in an environment of their own, because their requirements are not ours.
check-clients: check-agents $(CLIENTS)/.installed
	CLIENTS_BIN=$(abspath $(CLIENTS))/bin $(BIN)/pytest tests/clients/check_clients.py $(ARGS)

# Agents call home, so they and their mesh get a network with nothing but loopback.
check-agents: $(READY) $(AGENTS)/.installed
	AGENTS=$(abspath $(AGENTS)) unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
	$(BIN)/pytest tests/clients/check_agents.py $(AGENT_ARGS)

# Needs a Docker engine. WITH_DOCKER is a command that wraps the test and brings one, perhaps without a network.
check-compose: $(READY)
	$(BIN)/python -c 'from huggingface_hub import snapshot_download as get; \
	get("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")'
	$(WITH_DOCKER) $(BIN)/pytest tests/deploy/check_compose.py $(ARGS)

check-helm: $(READY) $(TOOLS)/bin/helm
	PATH="$(abspath $(TOOLS))/bin:$$PATH" $(BIN)/pytest tests/deploy/check_helm.py $(ARGS)

# Prometheus is for check-compose under an engine that can pull no image.
$(TOOLS)/bin/helm:
	micromamba create -q -y -p $(abspath $(TOOLS)) -c conda-forge kubernetes-helm=4 kubernetes-server etcd prometheus

$(CLIENTS)/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install -c constraints.txt -r tests/clients/requirements.txt
	@touch $@

$(AGENTS)/.installed: tests/clients/agents.txt tests/clients/package.json
	$(PYTHON) -m venv $(AGENTS)
	$(AGENTS)/bin/pip install -r tests/clients/agents.txt
	cp tests/clients/package.json $(AGENTS)
	npm install --prefix $(AGENTS) --ignore-scripts --no-package-lock --no-audit --no-fund
	@touch $@

# That build has only the AVX2 kernels. On a CPU with AVX-512, vLLM looks for its kernels under other names.
$(VLLM_VENV)/.installed: pyproject.toml
	$(BUILD_VLLM) $(VLLM_VENV)
	cd $(VLLM_VENV)/lib/python*/site-packages/vllm && for name in _C _C_AVX512; do \
	[ -e $$name.abi3.so ] || ln -s _C_AVX2.abi3.so $$name.abi3.so; done
	$(VLLM_VENV)/bin/pip install -e '.[vllm]' jsonschema pytest pytest-timeout
	@touch $@

$(LOOP): hatch_build.py $(wildcard common/afmesh/transport/csrc/*) | $(VENV)/.installed
	$(BIN)/python hatch_build.py
	@touch $@

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "afmesh needs Python 3.11 or later: pass PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	@touch $@
