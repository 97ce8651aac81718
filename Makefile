PYTHON ?= python3
# An edit recompiles a folder with UNITY=ON and a file with OFF. LAYERS builds fastest from nothing. It is remembered.
UNITY ?=
JOBS ?= $(shell nproc)
DEV_TORCH := $(shell sed -n 's/^torch==//p' requirements-dev.txt)
# The releases of PyTorch that `make wheels` builds for.
TORCH ?= $(DEV_TORCH)
# The releases that `make test-versions` tries, oldest first, and the target that it runs with each.
VERSIONS ?= 2.7.1 2.8.0 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0
SUITE ?= test

OUTER_PATH := $(PATH)
export PATH := $(CURDIR)/.venv/bin:$(PATH)
CXX_FILES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.h')
# A file's tests share their ranks and builds, so each file stays with one worker.
PYTEST = pytest -n $(JOBS) --maxprocesses 4 --dist loadfile --durations 10

.PHONY: setup demo wheels check test test-gpu test-stand-in test-install test-versions without-unity aarch64 stress fuzz conformance conformance-compiled models frameworks vllm mindspeed lint format sanitize bench clean

CONFIGURE = cmake -S . -B build/dev -G Ninja -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" \
  -DCMAKE_INSTALL_MESSAGE=NEVER $(if $(UNITY),-DANYPU_UNITY=$(UNITY))
NEEDS_CONFIGURE = [ ! -f build/dev/build.ninja ] || [ -n "$(UNITY)" ]
BUILD = cmake --build build/dev -j $(JOBS) && cmake --install build/dev --prefix python >/dev/null

# The package is installed without its native parts, which BUILD puts beside the sources.
define install_with
test -x .venv/bin/python || $(PYTHON) -m venv .venv
bash scripts/install-torch.sh .venv/bin/python $(DEV_TORCH)
.venv/bin/python -m pip install --quiet $(1)
.venv/bin/python -m pip install --quiet --no-build-isolation --no-deps -C wheel.cmake=false -e .
endef

# After `make demo` this adds the tests to the same build folder, and compiles nothing again.
setup: .venv/ready
	@if $(NEEDS_CONFIGURE) || ! grep -q '^ANYPU_DEVELOP:BOOL=ON' build/dev/CMakeCache.txt; then \
	  $(CONFIGURE) -DANYPU_DEVELOP=ON; fi
	@$(BUILD)

.venv/ready .venv/demo-ready: requirements-dev.txt pyproject.toml python/anypu.pth

.venv/ready: scripts/install-system-packages.sh
	bash scripts/install-system-packages.sh
	$(call install_with,-r requirements-dev.txt)
	touch $@ .venv/demo-ready

.venv/demo-ready:
	$(call install_with,-c requirements-dev.txt numpy scikit-build-core pybind11 cmake ninja)
	touch $@

demo: .venv/demo-ready
	@if $(NEEDS_CONFIGURE); then $(CONFIGURE); fi
	@$(BUILD)
	anypu run --nproc 2 examples/train_transformer.py

wheels:
	PATH="$(OUTER_PATH)" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) bash scripts/build-wheels.sh $(PYTHON) $(TORCH)

# The tests that start no process and no compiler.
check: setup
	$(PYTEST) -m "not slow"

test: setup
	cmake --build build/dev -j $(JOBS) --target cpp_tests gpu_stand_in
	ctest --test-dir build/dev --output-on-failure --no-tests=error
	$(PYTEST)

test-gpu:
	PYTHON=$(PYTHON) PATH="$(OUTER_PATH)" JOBS=$(JOBS) bash scripts/test-gpu.sh $(PART)

# The same suites on the stand-in for a GPU, of which `make test` runs a part.
# C++ programs are left out, since they switch the device on before a preloaded library has started.
test-stand-in: setup
	cmake --build build/dev -j $(JOBS) --target gpu_stand_in
	ANYPU_ON=cuda LD_PRELOAD="$(CURDIR)/build/dev/tests/support/gpu_stand_in/libgpu_stand_in.so" \
	  pytest -k "not test_it_runs_on_npu and not cpp-1"

test-install: .venv/ready
	pytest tests/install

test-versions:
	PATH="$(OUTER_PATH)" bash scripts/test-versions.sh $(PYTHON) $(SUITE) $(VERSIONS)

# Compiles each file by itself, which shows a missing include and a name that a neighbour in the folder supplied.
# It compiles against the oldest PyTorch, so one build checks both.
without-unity: .venv/ready
	bash scripts/make-environment.sh .venv/bin/python build/oldest $(firstword $(VERSIONS))
	build/oldest/bin/python -m pip install --quiet pybind11
	cmake -S . -B build/$@ -G Ninja -DANYPU_DEVELOP=ON -DANYPU_UNITY=OFF -DCMAKE_BUILD_TYPE=Debug \
	  -DCMAKE_CXX_FLAGS_DEBUG=-O0 -DPython_EXECUTABLE="$(CURDIR)/build/oldest/bin/python"
	cmake --build build/$@ -j $(JOBS) --target all cpp_tests gpu_stand_in

# Needs Debian's g++-aarch64-linux-gnu. It links nothing, so the installed PyTorch's headers serve.
aarch64: .venv/ready
	bash scripts/compile-for-aarch64.sh $(JOBS)

# What `make test` runs for seconds, a hundred times longer. The two-rank run then takes 20 minutes.
stress: setup
	cmake --build build/dev -j $(JOBS) --target runtime_test
	STRESS_SCALE=100 build/dev/tests/cpp/runtime_test --gtest_filter='Fuzz.*'
	STRESS_SCALE=100 pytest -s --timeout 1800 tests/python/stress

# op_db through torch.compile. Each sample is compiled, so a case gets only one.
conformance-compiled: setup
	cd tests/python && anypu run --chip generic --devices 2 python -m conformance.run --compile --samples 1

# Random programs against the CPU, of which `make test` runs 300.
fuzz: setup
	cd tests/python && anypu run --devices 2 python -m fuzz.run --programs 14000
	cd tests/python && anypu run --devices 2 --sanitize python -m fuzz.run --first 14000 --programs 3000
	cd tests/python && anypu run --devices 2 --sanitize --shuffle 1 python -m fuzz.run --first 17000 --programs 3000

conformance: setup
	cd tests/python && anypu run --sanitize python -m conformance.run
	cd tests/python && anypu run --chip generic python -m conformance.run --precision
	pip install --quiet -r requirements-models.txt && python tests/python/numerics/exhaustive.py

# Real models from transformers, some of them downloaded.
models: setup
	pip install --quiet -r requirements-models.txt
	pytest tests/models

frameworks: setup
	bash tests/frameworks/install.sh
	build/frameworks/bin/python -m pytest tests/frameworks

vllm: setup
	bash tests/vllm/install.sh
	build/vllm/bin/python -m pytest tests/vllm

# MEGATRON, MINDSPEED, MINDSPEED_LLM and MINDSPEED_MM name checkouts. docs/mindspeed.md has their revisions.
mindspeed: .venv/ready
	bash tests/mindspeed/install.sh
	build/mindspeed/bin/python -m pytest tests/mindspeed

lint: setup
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	mypy
	bash scripts/clang-tidy.sh

format: .venv/ready
	clang-format -i $(CXX_FILES)
	ruff format .
	ruff check --fix .

sanitize: sanitize-thread sanitize-address,undefined

sanitize-%: .venv/ready
	cmake -S . -B build/$@ -G Ninja -DANYPU_DEVELOP=ON -DANYPU_WITH_TORCH=OFF -DANYPU_SANITIZE=$*
	cmake --build build/$@ -j $(JOBS) --target cpp_tests
	ctest --test-dir build/$@ --output-on-failure --no-tests=error

# Every bench/bench_*.py prints one table.
bench: setup
	pip install --quiet -r requirements-models.txt
	@for script in bench/bench_*.py; do python $$script || exit; done

clean:
	rm -rf build python/anypu/lib python/anypu/include python/anypu/_build_info.py python/*/*.so
