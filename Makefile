PYTHON ?= python3
BIN := .venv/bin
# Test processes. Ray fails to start on a busy machine, so keep to one for each core.
JOBS ?= 2
# The markers of the tests in `test-slow`. `test` runs all the others but `kubelet`.
SLOW := ray or kubernetes or packaging or slow
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
# The compiler's version sets the oldest protobuf runtime that the wheel works with.
PROTOC := grpcio-tools==1.71.2
# The commit of the last release, which `buf breaking` compares with. Empty before the first.
LAST_RELEASE ?= $(shell sed -e '/^\#/d' .ci/last-release)

export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo demo-ui test test-slow test-kubelet test-oldest-ray faults lint format generate check-generated breaking bench bench-planning bench-closed-loop bench-reaction bench-idle bench-kuberay bench-scale bench-hub bench-hub-history bench-web bench-simulator-accuracy constraints clean

demo: .venv/.demo
	@$(BIN)/heliostat demo

demo-ui: .venv/.demo
	@$(BIN)/heliostat demo --ui

test: .venv/.dev
	$(BIN)/pytest -m 'not ($(SLOW) or kubelet)' --numprocesses $(JOBS) --dist worksteal $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m '$(SLOW)' --numprocesses $(JOBS) --dist loadgroup --no-loadscope-reorder $(ARGS)

# Needs root. One cluster serves all the tests, so they run in one process.
test-kubelet: .venv/.dev
	$(BIN)/pytest tests/kubelet $(ARGS)

test-oldest-ray: FILES ?= scaling ray_tools planning recovery monitor beside_ray learning savings why
test-oldest-ray: .venv-oldest/.ready
	.venv-oldest/bin/pytest $(FILES:%=tests/e2e/test_%.py) tests/state/test_real_closing.py \
		tests/state/test_real_holders.py $(ARGS)

faults: .venv/.dev
	$(BIN)/python -m tests.faults $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/buf format --write

generate: .venv/.dev .venv-protoc/.ready
	$(BIN)/python -m scripts.generate --compiler .venv-protoc/bin/python

check-generated: .venv/.dev .venv-protoc/.ready
	$(BIN)/python -m scripts.generate --compiler .venv-protoc/bin/python --check

# With a short hash, buf looks only through the latest 50 commits.
breaking: .venv/.dev
ifeq ($(strip $(LAST_RELEASE)),)
	@echo "No release is named in .ci/last-release, so there is no API to compare with."
else
	$(BIN)/buf breaking --against ".git#ref=$$(git rev-parse --verify '$(strip $(LAST_RELEASE))^{commit}')"
endif

bench: .venv/.dev
	$(BIN)/python -m benchmarks.planning $(ARGS)
	$(BIN)/python -m benchmarks.closed_loop $(ARGS)

bench-planning: .venv/.dev
	$(BIN)/python -m benchmarks.planning $(ARGS)

bench-closed-loop: .venv/.dev
	$(BIN)/python -m benchmarks.closed_loop $(ARGS)

bench-reaction: .venv/.dev
	$(BIN)/python -m benchmarks.reaction $(ARGS)

bench-idle: .venv/.dev
	$(BIN)/python -m benchmarks.idle $(ARGS)

bench-kuberay: .venv/.dev
	$(BIN)/python -m benchmarks.kuberay $(ARGS)

bench-scale: .venv/.dev
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-hub: .venv/.dev
	$(BIN)/python -m benchmarks.hub $(ARGS)

bench-hub-history: .venv/.dev
	$(BIN)/python -m benchmarks.hub.history $(ARGS)

bench-web: .venv/.dev
	$(BIN)/python -m benchmarks.web $(ARGS)

bench-simulator-accuracy: .venv/.dev
	$(BIN)/python -m benchmarks.simulator_accuracy $(ARGS)

constraints: .venv/.dev
	$(BIN)/python $(PIP_INSTALL) uv
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make constraints' --output-file constraints.txt $(ARGS)

clean:
	rm -rf .venv .venv-oldest .venv-protoc .tools .kubelet-cache dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Heliostat needs Python 3.11 or later. Name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Heliostat and Ray into .venv (about a minute, once)"
	@$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[ray]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Heliostat, Ray and the development tools into .venv (about a minute, once)"
	@$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[ray,vertex,dev]'
	@touch $@ .venv/.demo

# The command line of this Ray does not load with a later click.
.venv-oldest/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-oldest
	grep -vE '^(ray|click)==' constraints.txt > .venv-oldest/constraints.txt
	.venv-oldest/bin/python $(PIP_INSTALL) --no-compile --constraint .venv-oldest/constraints.txt \
		--editable '.[ray]' ray==2.47.1 'click<8.3' opencensus pytest pytest-asyncio pytest-timeout
	@touch $@

.venv-protoc/.ready: Makefile
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/python $(PIP_INSTALL) $(PROTOC)
	@touch $@
