PYTHON ?= python3
# The environment with vLLM takes minutes to build, so it outlives the checkout.
FULL ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvd/test
PEERS ?= $(dir $(FULL))peers
GPU ?= $(dir $(FULL))gpu
SGLANG ?= $(FULL)-sglang
GUEST ?= $(dir $(FULL))guest
RELEASES := $(shell cut -d' ' -f1 tests/vllm-releases)
NEWEST := $(lastword $(RELEASES))
VLLM ?= $(NEWEST)
OLDER := $(filter-out $(NEWEST),$(RELEASES))
PARALLEL = -n 3 --dist loadfile --no-loadscope-reorder
# A layered environment would also load the pytest plugins of the packages that it hides.
ON_A_LAYER = -q -p no:cacheprovider --disable-plugin-autoload -p timeout -p xdist
IN_THE_GUEST = -v --color=no -p no:cacheprovider --disable-plugin-autoload -p timeout --timeout=600
# The longest files come first, or one of them would run alone at the end.
WITH_VLLM = tests/start_matrix tests/cluster tests/engine tests/devices
SCHEDULER_TESTS = $(addprefix tests/engine/test_,$(addsuffix .py,control engine_events groups handoff identity models parallel scheduler settings_audit start updates))
# Of the slower files, the tests that reach into vLLM's scheduler.
SCHEDULER_TESTS += $(addprefix tests/engine/test_serving.py::test_,burst_loads_its_shared_prefix_once abort_or_reset_at_every_step_of_a_load_in_pieces of_a_sliding_window_only_the_ends_of_prompt_and_output_are_stored)
SCHEDULER_TESTS += tests/engine/test_nodes.py::test_abort_at_every_step_leaves_nothing_pinned
SCHEDULER_TESTS += $(addprefix tests/engine/test_layerwise.py::test_,load_that_lands_after_its_deadline_but_within_its_step_has_failed request_that_was_preempted_during_a_failed_step_does_not_get_its_token)
C_SOURCES = kvd/cache/keys/_table.c kvd/devices/_copy.c $(wildcard kvd/devices/cuda/native/*)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-vllm demo-sglang bench bench-serving bench-sglang bench-peers bench-cluster bench-links bench-gpu gpu-bundle soak soak-network soak-shared
.PHONY: test test-daemon test-shared test-engine test-sglang test-deploy test-rdma test-releases test-next test-fast
.PHONY: lint manifest models dev tools vllm full sglang peers

demo: .venv/installed
	.venv/bin/kvd demo

demo-vllm: full
	$(FULL)/bin/kvd demo --vllm

demo-sglang: sglang
	$(SGLANG)/bin/python -m kvd demo --sglang

bench: .venv/installed
	.venv/bin/kvd bench

# On vLLM 0.33, since LMCache does not start under the newest.
bench-serving: export BENCHMARK = bench.serving
bench-serving:
	if nvidia-smi -L >/dev/null 2>&1; then \
		PYTHON=$(PYTHON) tests/bench/install-gpu $(GPU)-0.33.0 0.33.0 && \
		tests/bench/run-gpu $(GPU)-0.33.0/daemon/bin/python $(GPU)-0.33.0/engine/bin/python --device=cuda $(ARGS); \
	else \
		$(MAKE) peers && \
		LD_LIBRARY_PATH=$(PEERS)/mooncake tests/bench/run-gpu $(PEERS)/bin/python $(PEERS)/bin/python --device=cpu $(ARGS); \
	fi

bench-sglang: sglang
	PYTHONPATH=tests $(SGLANG)/bin/python -m bench.sglang_ttft $(ARGS)

peers: full
	$(MAKE) release-0.33.0
	tests/bench/install-peers $(FULL)-vllm-0.33.0 $(PEERS)

bench-peers: peers
	tests/bench/run-peers $(PEERS) $(ARGS)

bench-cluster: tools
	PYTHONPATH=tests $(FULL)/bin/python -m bench.cluster $(ARGS)

bench-links: .venv/installed
	PYTHONPATH=tests .venv/bin/python -m bench.links $(ARGS)

bench-gpu:
	PYTHON=$(PYTHON) tests/bench/install-gpu $(GPU)-$(VLLM) $(VLLM)
	tests/bench/run-gpu $(GPU)-$(VLLM)/daemon/bin/python $(GPU)-$(VLLM)/engine/bin/python $(ARGS)

gpu-bundle: dev
	PYTHONPATH=tests .venv/bin/python -m bench.bundle --vllm $(VLLM) $(ARGS)

soak: .venv/installed
	PYTHONPATH=tests .venv/bin/python -m soak.run $(ARGS)

soak-network: dev
	PYTHONPATH=tests .venv/bin/python -m soak.outages $(ARGS)

soak-shared: tools
	PYTHONPATH=tests $(FULL)/bin/python -m soak.shared $(ARGS)

# What needs no vLLM runs while vLLM is being built.
test: dev tools
ifdef ARGS
	$(MAKE) full
	$(FULL)/bin/pytest $(PARALLEL) $(ARGS)
else
	$(MAKE) -j2 vllm test-daemon
	$(MAKE) test-shared test-engine test-sglang test-deploy test-rdma test-releases
endif

test-daemon: dev
	.venv/bin/pytest $(PARALLEL) $(addprefix --ignore ,$(WITH_VLLM) tests/sglang_engine tests/deploy tests/shared) $(ARGS)

# These mostly wait, so more of them run at once.
test-shared: tools
	$(FULL)/bin/pytest -n 6 tests/shared $(ARGS)

test-engine: full
	$(FULL)/bin/pytest $(PARALLEL) $(WITH_VLLM) $(ARGS)

test-sglang: sglang
	$(SGLANG)/bin/python -m pytest $(ON_A_LAYER) -n 2 --dist loadfile tests/sglang_engine $(ARGS)

test-deploy: tools
	$(FULL)/bin/pytest $(PARALLEL) tests/deploy $(ARGS)

# A virtual machine provides the RDMA adapters. Outside CI, this is skipped where none can be installed.
test-rdma: dev
	if tests/install-guest $(GUEST); then \
		PYTHONPATH=tests .venv/bin/python -m rdma.guest $(GUEST) $(CURDIR)/.venv/bin/python -m pytest \
			$(IN_THE_GUEST) tests/rdma/soft_roce.py $(ARGS); \
	else \
		echo "The Soft-RoCE tests need Debian on x86-64, and micromamba, mamba or conda" >&2; test -z "$$CI"; \
	fi

# The older releases, side by side. Each has a small environment on top of the full one.
# To keep CI short, a test that has both kinds of scheduling runs here only with vLLM's default, the asynchronous one.
test-releases: full
	$(MAKE) -j4 --output-sync --keep-going $(addprefix test-on-,$(OLDER)) SELECTION='-k "async or not sync"'

# 0.33 starts last, after its kernels are built, and would leave a core idle.
test-on-0.33.0: WORKERS = -n 2
test-on-0.33.0: MORE_TESTS = tests/engine/test_real_models.py::test_sliding_window_around_window_and_block_edges tests/engine/real_drafters.py tests/engine/released_connector.py
test-on-0.34.0: MORE_TESTS = tests/engine/test_simulated_gpu.py
test-on-%: release-%
	$(FULL)-vllm-$*/bin/python -m pytest $(ON_A_LAYER) $(WORKERS) $(SELECTION) $(SCHEDULER_TESTS) $(MORE_TESTS) $(ARGS)

# Whatever the index offers today, supported or not.
test-next: full
	newest=$$($(FULL)/bin/pip index versions vllm | sed -n 's/^vllm (\(.*\))$$/\1/p') && \
		$(MAKE) test-on-$${newest:?the index lists no vLLM} ARGS="$(PARALLEL) $(ARGS)"

release-0.33.0: KERNELS = --kernels
release-%: $(FULL)-vllm-%/pyvenv.cfg
	tests/install-vllm $(<D) $* $(KERNELS)

.PRECIOUS: $(FULL)-vllm-%/pyvenv.cfg
$(FULL)-vllm-%/pyvenv.cfg:
	tests/layer-venv $(FULL) $(@D)

test-fast: dev
	.venv/bin/pytest -n 3 -m "not slow" tests/core tests/daemon $(ARGS)

lint: dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

manifest: tools
	$(FULL)/tools/bin/helm template kvd deploy/helm --namespace=kvd --set=existingSecret=kvd >deploy/kubernetes/kvd.yaml

models: full
	PYTHONPATH=tests $(FULL)/bin/python -m start_matrix --write

.venv/installed: pyproject.toml $(C_SOURCES)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e ".[ucx]"
	touch $@

dev: .venv/installed
	.venv/bin/pip install -q -e ".[ucx,valkey,s3,dev]"

$(FULL)/bin/pip:
	$(PYTHON) -m venv $(FULL)

tools: | $(FULL)/bin/pip
	tests/install-tools $(FULL)
	$(FULL)/bin/pip install -q -e ".[ucx,valkey,s3,dev]"

vllm: | $(FULL)/bin/pip
	tests/install-vllm $(FULL) $(NEWEST) --kernels

sglang: full
	tests/install-sglang $(FULL) $(SGLANG)

full: tools
	$(MAKE) vllm
	$(FULL)/bin/pip install -q -e ".[cu12,valkey,s3,dev]" vllm-router==0.1.17
	$(FULL)/bin/pip install -q --no-deps nixl==1.5.1 nixl-cu12==1.5.1
	$(FULL)/bin/pip install -q --no-deps ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1
