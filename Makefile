PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready
PROTOC = $(BIN)/python -m grpc_tools.protoc -Ifedshot/v1=proto proto/fedshot.proto
STUBS = --python_out=$(1) --grpc_python_out=$(1) --mypy_out=$(1) --mypy_grpc_out=$(1)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: bench flower figure demo test test-long test-deploy lint stubs

demo: $(READY)
	$(BIN)/fedshot demo

test: $(READY)-dev
	$(BIN)/pytest -n 2 -m "not slow"

test-long: $(READY)-dev
	$(BIN)/pytest -n 2 -m "slow and not docker"

test-deploy: $(READY)-dev
	$(BIN)/pytest -m "docker or kubernetes or namespaces" tests/deployment

lint: $(READY)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	rm -rf build/stubs && mkdir -p build/stubs
	$(PROTOC) $(call STUBS,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/fedshot/v1 common/fedshot/v1

bench: $(READY)-dev
	@OPENBLAS_NUM_THREADS=1 PYTHONPATH=benchmarks:tests $(BIN)/python benchmarks/speed.py $(PARTS)

# An optional yardstick for `make bench`. Its requirements conflict with fedshot's.
flower:
	$(PYTHON) -m venv build/flower
	build/flower/bin/pip install -q flwr==1.42.0

figure: $(READY)-dev
	$(BIN)/fedshot simulate --problem ridge,logistic --method mre-c,average -m 1e4,3e4,1e5,3e5,1e6 \
		--instances 100 --seed 2021 --plot docs/figure3.png

stubs: $(READY)-dev
	$(PROTOC) $(call STUBS,common)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(READY)-dev: $(READY) requirements-dev.txt
	$(BIN)/pip install -q -c constraints.txt -e ".[dask,docker,plot,postgres]" -r requirements-dev.txt
	touch $@
