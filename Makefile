PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A file's tests share models and servers. In their own order, the files with the longest tests start early.
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
BUILD_INPUTS := pyproject.toml setup.py $(wildcard jaxllm/kernels/native/src/*)

.PHONY: demo install test test-all fuzz lint reference proto

demo: install
	$(BIN)/python examples/demo.py $(MODEL)

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(PYTEST) -m 'not slow' $(TESTS)

test-all: $(VENV)/.installed-dev
	$(PYTEST) $(TESTS)

fuzz: $(VENV)/.installed-dev
	$(PYTEST) --hypothesis-profile long --timeout 0 $(or $(TESTS),tests/fuzz)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	$(BIN)/python docs/reference.py

# Generated code refuses a runtime that is older than its generator, so that is the oldest which we support.
proto: | $(BIN)/python
	$(BIN)/pip install --quiet --no-warn-conflicts --upgrade --target $(VENV)/protoc grpcio-tools==1.76.0 protobuf==6.31.1
	PYTHONPATH=$(VENV)/protoc $(BIN)/python -m grpc_tools.protoc -I. --python_out=$(VENV) --pyi_out=$(VENV) --grpc_python_out=. jaxllm/serve/proto/inference.proto
	mv $(VENV)/jaxllm/serve/proto/inference_pb2.py* jaxllm/api/rpc/

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --editable '.[test,oracle,lint]'
	touch $@ $(VENV)/.installed
