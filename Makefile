# Every target does its own set-up. All that it needs is Python 3.11+ and make.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
REQUIREMENTS := python_port/tenport/requirements
# The CUDA extra that suits the driver and the card, if there is one.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda13" : "cuda12") }')
LISTS = $(foreach name,base webgpu $(CUDA) $(1),$(REQUIREMENTS)/$(name).txt)
# The benchmarks' peers need their own versions of the CUDA libraries.
PINS = $(foreach name,base webgpu examples $(if $(filter bench,$(1)),,$(CUDA)),$(REQUIREMENTS)/tested/$(name).txt)
PIP = -m pip install --quiet --disable-pip-version-check
INSTALL = $(PYTHON) -m venv .tools/installer && .tools/installer/bin/python $(PIP) py-rattler && \
	.tools/installer/bin/python scripts/install_tools.py $(1) .tools

export PATH := $(CURDIR)/.tools/bin:$(PATH)
export LANG ?= C.UTF-8
export PYTHONPATH := $(CURDIR)/python_port$(if $(PYTHONPATH),:$(PYTHONPATH))
export LD_LIBRARY_PATH := $(CURDIR)/.tools/vulkan/loader$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH))
export TENPORT_PYTHON := $(VENV)/bin/python
# make looks a simple command up in its own PATH, not in the one exported above.
RUN := env

.PHONY: setup adapter doctor demo test test-long test-nx sanitize test-models lint format generate pins package bench bench-ops bench-stock bench-cpu bench-loops bench-onnx bench-nx bench-llm bench-vjepa2 bench-port bench-callers bench-memory bench-load bench-unrolled

.venv/bin/python:
	$(PYTHON) -m venv "$(VENV)"

.venv/%.installed: $(REQUIREMENTS)/*.txt $(REQUIREMENTS)/tested/*.txt | .venv/bin/python
	"$(TENPORT_PYTHON)" $(PIP) $(addprefix -r ,$(call LISTS,$*)) $(addprefix -c ,$(call PINS,$*))
	@touch $@

setup:
	@elixir -e 'System.halt(if Version.match?(System.version(), ">= 1.17.0") and \
		System.otp_release() >= "26", do: 0, else: 1)' 2>/dev/null || { \
		echo "Installing Elixir under .tools/" && $(call INSTALL,elixir); }

# Where Linux has no GPU for WebGPU, the tests run it in software, on a recent lavapipe.
adapter: .venv/base.installed
	@test "$$(uname)" != Linux || test -e .tools/vulkan/loader/libvulkan.so.1 || \
		"$(TENPORT_PYTHON)" -c 'from tenport.backends.webgpu.adapters import is_software, listed; \
		raise SystemExit(all(map(is_software, listed())))' || { \
		echo "Installing lavapipe under .tools/" && $(call INSTALL,lavapipe); }

test test-long test-nx test-models: adapter
test test-long test-nx test-models: export VK_LOADER_DRIVERS_DISABLE ?= lvp_icd*

doctor: .venv/base.installed
	"$(TENPORT_PYTHON)" -m tenport doctor $(if $(DEVICE),--device $(DEVICE))

demo: setup .venv/base.installed
	@for name in commands precision small_vjepa digits; do \
		echo; echo "== examples/$$name.exs"; elixir examples/$$name.exs || exit; done

test: setup .venv/dev.installed .venv/examples.installed
	"$(TENPORT_PYTHON)" -m pytest -q -n auto
	cd elixir_client && mix test
	@echo "The Nx backend was left out, because it needs Nx. Test it with: make test-nx"

# Takes 16 GB of memory.
test-long: setup .venv/dev.installed
	"$(TENPORT_PYTHON)" -m pytest -q -n auto tests/test_bad_input.py --fuzz 50
	cd elixir_client && KILLS=200 FUZZ=100 TENPORT_TEST_HUGE=1 \
		mix test test/faults_test.exs test/protocol_test.exs

test-nx: setup $(if $(SUITE),.venv/base.installed,.venv/bench.installed .venv/examples.installed)
	@test -n "$(SUITE)" || test -f build/models/expected.safetensors || \
		"$(TENPORT_PYTHON)" elixir_client/nx/test/support/record_models.py build/models
	cd elixir_client/nx && { test -n "$$ERL_LIBS" || mix deps.get; } && \
		MODELS="$(CURDIR)/build/models" mix test

# Needs a GPU, and compute-sanitizer from the CUDA toolkit. Our kernels are all named `kernel`.
# racecheck crashes if it is told to skip the libraries', so its reports of those are passed over.
# Past ten processes at once, the next one hangs as it starts. A pytest worker needs up to four.
SANITIZER = TENPORT_CUDA_POOL=off compute-sanitizer --target-processes all
SANITIZED = "$(TENPORT_PYTHON)" -m pytest -q -n 2 -k "cuda and not billion" \
	$(patsubst %,tests/test_%.py,tensor_cores gguf language_ops quantized compiler) \
	tests/test_single_launch.py tests/test_row_kernels.py \
	tests/test_linalg.py::test_systems_that_need_pivoting \
	tests/test_numerics.py::test_long_sorts_running_sums_and_scatters
sanitize: .venv/dev.installed
	$(SANITIZER) --tool memcheck --error-exitcode 1 --kernel-name kne=kernel $(SANITIZED)
	mkdir -p build
	$(SANITIZER) --tool racecheck --racecheck-num-workers 2 --print-limit 0 \
		--log-file build/racecheck.log $(SANITIZED) --own-kernels
	! grep "at kernel+" build/racecheck.log

test-models: setup .venv/dev.installed .venv/examples.installed
	cd elixir_client && mix test --only models --only installs

lint: setup .venv/dev.installed
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/mypy"
	"$(VENV)/bin/mypy" --platform darwin
	"$(VENV)/bin/lint-imports"
	"$(TENPORT_PYTHON)" scripts/generate_ops.py --check
	$(RUN) mix format --check-formatted
	cd elixir_client && mix compile --force --warnings-as-errors
	$(RUN) elixir scripts/dialyze.exs

format: setup .venv/dev.installed
	"$(VENV)/bin/ruff" format
	"$(VENV)/bin/ruff" check --fix
	$(RUN) mix format

generate: .venv/base.installed
	"$(TENPORT_PYTHON)" scripts/generate_ops.py

# After a change to a list of requirements. For newer versions: make pins FLAGS=--upgrade
pins:
	$(PYTHON) -m venv .tools/installer && .tools/installer/bin/python $(PIP) uv
	.tools/installer/bin/python scripts/pin_packages.py $(FLAGS)

# Both Hex packages as plain files, under build/packages.
package: setup
	$(RUN) elixir scripts/package.exs build/packages

# make bench DEVICE=cpu WORKLOADS="chain sgd_step"
bench: setup .venv/bench.installed
	$(if $(CUDA),"$(TENPORT_PYTHON)" $(PIP) "jax[$(CUDA)]")
	"$(TENPORT_PYTHON)" benchmarks/run.py $(WORKLOADS) $(if $(DEVICE),--device $(DEVICE)) $(FLAGS)
	@$(if $(WORKLOADS),,$(MAKE) bench-ops bench-cpu bench-llm FLAGS=)
	@$(if $(WORKLOADS),,$(MAKE) bench-loops FLAGS=$(if $(ERL_LIBS),--nx))
	@$(if $(WORKLOADS),,$(if $(ERL_LIBS),$(MAKE) bench-nx $(if $(CUDA),bench-stock) FLAGS=,echo "For Nx, run: make bench-nx bench-stock"))

# make bench-ops DEVICE=cpu OPS="top_k_rows transpose"
bench-ops: .venv/bench.installed
	"$(TENPORT_PYTHON)" benchmarks/ops.py $(OPS) $(if $(DEVICE),--device $(DEVICE)) $(FLAGS)

# make bench-stock MODELS="bert resnet" FLAGS=--profile
bench-stock: setup .venv/bench.installed .venv/examples.installed
	"$(TENPORT_PYTHON)" benchmarks/stock.py $(MODELS) $(if $(DEVICE),--device $(DEVICE)) $(FLAGS)

# make bench-cpu MODELS=minilm_1x20 FLAGS=--profile
bench-cpu: setup .venv/bench.installed
	"$(TENPORT_PYTHON)" benchmarks/cpu.py $(MODELS) $(FLAGS)

bench-onnx: setup .venv/bench.installed
	"$(TENPORT_PYTHON)" benchmarks/onnx_exports.py build/onnx
	"$(TENPORT_PYTHON)" benchmarks/onnx_models.py build/onnx $(if $(DEVICE),--device $(DEVICE)) $(FLAGS)

bench-loops: setup .venv/bench.installed
	$(if $(CUDA),"$(TENPORT_PYTHON)" $(PIP) "jax[$(CUDA)]")
	"$(TENPORT_PYTHON)" benchmarks/loops.py $(if $(DEVICE),--device $(DEVICE)) $(FLAGS)

bench-nx: setup .venv/bench.installed .venv/examples.installed
	"$(TENPORT_PYTHON)" benchmarks/nx.py $(DEVICE)

# make bench-llm SCENARIOS="1b 8b_q4_0". On a GPU, all of them write 24 GB of models under build/.
bench-llm: setup .venv/bench.installed
	"$(TENPORT_PYTHON)" benchmarks/llm.py $(SCENARIOS) $(if $(DEVICE),--device $(DEVICE)) $(FLAGS)

bench-vjepa2: setup .venv/bench.installed .venv/examples.installed
	"$(TENPORT_PYTHON)" benchmarks/vjepa2.py $(FLAGS)

bench-port: setup .venv/base.installed
	$(RUN) elixir benchmarks/port.exs

bench-callers: setup .venv/base.installed
	$(if $(DEVICE),TENPORT_DEVICE=$(DEVICE)) $(RUN) elixir benchmarks/callers.exs

bench-memory: setup .venv/base.installed
	$(RUN) elixir benchmarks/memory.exs

bench-load: setup .venv/base.installed
	$(RUN) elixir benchmarks/load.exs
	$(RUN) elixir benchmarks/neighbour.exs

bench-unrolled: .venv/base.installed
	"$(TENPORT_PYTHON)" benchmarks/unrolled.py $(DEVICE)
