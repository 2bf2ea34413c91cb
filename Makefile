PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-full test-gpu demo lint fuzz bench bench-gpu

# Without bytecode, each of the many processes that the tests start would compile all it imports.
unexport PYTHONDONTWRITEBYTECODE

test: .venv/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --quick $(ARGS)

test-full:
	$(MAKE) test ARGS='--full $(ARGS)'

# The extra that suits NVIDIA's driver, after a comma, or nothing if there is none.
# CUDA 13 needs driver 580, and compiles for nothing older than sm_75.
CUDA_EXTRA = $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { print (int($$1) >= 580 && $$2 + 0 >= 7.5 ? ",cuda13" : ",cuda12"); exit }')

# An environment of its own, since the dev extra's CuPy may not suit the driver.
# Collecting the tests imports jedi.
test-gpu:
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --disable-pip-version-check --no-compile \
		jedi pytest pytest-xdist --editable '.[plot,wgpu$(CUDA_EXTRA)]'
	.venv-gpu/bin/python tests/on_hardware.py $(ARGS)

demo: .venv/.installed
	$(BIN)/relalg demo springs

# The peers have an environment of their own, since they are large and pin their dependencies.
BENCH := .venv-bench/bin/python
GPU_CASES := springs,heat,jacobi,fem,mpm,skinning,cg,launch
bench: CASES ?= $(GPU_CASES),spheres
bench-gpu: CASES ?= $(GPU_CASES)
IMPLS ?= numba,taichi,warp,c,relalg

bench: .venv-bench/.installed
	$(BENCH) -m compileall -q relalg backends staging typed  # as pip has done for the peers
	$(BENCH) benchmarks/run.py --impl $(IMPLS) --only $(CASES) --json .venv-bench/results.json
	$(BENCH) benchmarks/ratios.py .venv-bench/results.json
	$(BENCH) benchmarks/wide/run.py
	$(BENCH) benchmarks/wide/run.py --folder benchmarks/searches
	$(BENCH) benchmarks/wide/run.py --folder benchmarks/further
	$(BENCH) benchmarks/gradients/run.py
	$(BENCH) benchmarks/gradients/long_run.py
	$(BENCH) benchmarks/gradients/stress.py
	$(BENCH) benchmarks/cliffs.py
	$(BENCH) benchmarks/sparse_grids.py
	$(BENCH) benchmarks/run.py --impl $(IMPLS) --startup
	$(BENCH) benchmarks/prepare.py
	$(BENCH) benchmarks/lulesh.py
	$(BENCH) benchmarks/read_obj.py
	$(BENCH) benchmarks/spheres_scaling.py
	$(BENCH) benchmarks/collide.py $(MESH)
	$(BENCH) benchmarks/edits.py $(MESH)
	$(BENCH) benchmarks/exported.py
	$(BENCH) benchmarks/partitions.py
	$(BENCH) benchmarks/ranks.py

# Warp and Taichi have no wheels for some systems, and the benchmark runs without them.
GPU_PIP := .venv-gpu/bin/pip install --quiet --disable-pip-version-check

bench-gpu:
	@test -n '$(CUDA_EXTRA)' || { echo 'bench-gpu needs an NVIDIA GPU, and nvidia-smi lists none. For the CPU, run: make bench' >&2; exit 1; }
	$(PYTHON) -m venv .venv-gpu
	$(GPU_PIP) --editable '.[wgpu$(CUDA_EXTRA)]'
	-$(GPU_PIP) warp-lang
	-$(GPU_PIP) taichi
	.venv-gpu/bin/python benchmarks/run_gpu.py --only $(CASES) --json .venv-gpu/results.json $(ARGS)

.venv-bench/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	$(BENCH) -m pip install --quiet --disable-pip-version-check --editable '.[bench,mpi]'
	touch $@

SECONDS_EACH ?= 600

fuzz: .venv/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check atheris
	$(BIN)/python tests/fuzzing.py readers -max_total_time=$(SECONDS_EACH)
	$(BIN)/python tests/fuzzing.py checkpoints -max_total_time=$(SECONDS_EACH)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/python .ci/floors.py

# pip, not python, is the target: a venv whose creation failed half-way has only python.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("relalg needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# The demo does not wait for the checkers to download.
.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable '.[dev]'
	touch .venv/.installed $@
