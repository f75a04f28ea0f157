# Go and make are enough for everything here but `lint`, which needs golangci-lint,
# and `test-gpu` and `bench`, which need a GPU. `lib` needs a C compiler, and `test-python` ruff, mypy and pytest.

TRACE    ?= trace/testdata/gpt2-train.trace.gz
FUZZTIME ?= 5m
GOOS     ?= $(shell go env GOOS)
GOARCH   ?= $(shell go env GOARCH)
DIST     ?= dist
LIB      ?= dist/lib
PYTHON   ?= python3
PACKAGE  ?= python/gpumem
CUDA_HOME ?= /usr/local/cuda
GLIBC    ?= $(DIST)/glibc-2.28
SYSROOT   = $(abspath $(GLIBC))/$(shell uname -m)-conda-linux-gnu/sysroot
CONDA_PLATFORM = linux-$(subst x86_,,$(shell uname -m))
RELEASE  := gpumem-$(GOOS)-$(GOARCH)

.PHONY: bench-c bench-models test-python test-python-gpu lib python wheel manylinux-wheel run test test-race test-gpu lint bench fuzz dist

run:
	go run ./cmd/gpumem replay $(TRACE)

test:
	go test ./...

# Leaves out the packages that format and print, which are slow under the race detector. `make test` does the vetting.
# By default, each test binary would sleep for a second at its exit.
test-race:
	GORACE=atexit_sleep_ms=0 go test -race -short -vet=off $$(go list ./... | grep -Ev '/gpumem/(bench|cmd|docs|report|snapshot)(/|$$)')

# One package at a time, since some tests measure the device's free memory.
test-gpu:
	GPUMEM_TEST_GPU=1 go test -count=1 -p 1 ./...

lint:
	go build ./...
	go vet ./...
	golangci-lint run ./...

bench:
	go run ./bench
	$(MAKE) bench-c bench-models

bench-c: lib
	$(CXX) -std=c++20 -O2 -Icapi -I$(CUDA_HOME)/include bench/peers/c_calls.cpp -L$(LIB) -L$(CUDA_HOME)/lib64/stubs -lgpumem -lcuda -o $(LIB)/c_calls
	LD_LIBRARY_PATH=$(LIB):$$LD_LIBRARY_PATH $(LIB)/c_calls

# A whole run, with no ARGS, also draws the README's chart, which takes matplotlib.
bench-models: SHELL := /bin/bash
bench-models: python
	mkdir -p $(DIST)
	set -o pipefail; PYTHONPATH=python $(PYTHON) bench/models/compare.py $(ARGS) | tee $(DIST)/models.md
	$(if $(ARGS),,$(PYTHON) bench/models/chart.py $(DIST)/models.md $(DIST)/models.svg)

fuzz:
	fuzz/run.sh $(FUZZTIME)

dist:
	mkdir -p $(DIST)/$(RELEASE)
	GOOS=$(GOOS) GOARCH=$(GOARCH) go build -trimpath -ldflags='-s -w' -o $(DIST)/$(RELEASE)/ ./cmd/gpumem
	cp LICENSE README.md CHANGELOG.md $(TRACE) $(DIST)/$(RELEASE)/
	tar -C $(DIST) -czf $(DIST)/$(RELEASE).tar.gz $(RELEASE)
	rm -r $(DIST)/$(RELEASE)

# The C interface: libgpumem.so and gpumem.h. cmd/libgpumem/signals.go says why Go's stacks must not shrink.
lib:
	CGO_ENABLED=1 go build -trimpath -buildmode=c-shared -ldflags='-s -w -X runtime.godebugDefault=gcshrinkstackoff=1 -extldflags=-Wl,-soname,libgpumem.so' -o $(LIB)/libgpumem.so ./cmd/libgpumem
	cp capi/gpumem.h $(LIB)/

# Makes python/ usable in place, with PYTHONPATH=python.
python:
	$(MAKE) lib LIB=$(PACKAGE)/lib
	$(CC) -O2 -fPIC -fno-plt -fno-semantic-interposition -shared -s -Icapi -o $(PACKAGE)/lib/cupy_native.so python/gpumem/_cupy_native.c
	$(CC) -O2 -fPIC -shared -s -o $(PACKAGE)/lib/site.so python/gpumem/_site.c
	go build -trimpath -ldflags='-s -w' -o $(PACKAGE)/lib/ ./cmd/gpumem

wheel:
	$(PYTHON) -m pip wheel --no-deps --wheel-dir $(DIST) .
	rm -rf build python/*.egg-info

# A wheel for every Linux that PyTorch runs on. micromamba fetches glibc 2.28 to link against.
manylinux-wheel:
	test -d $(GLIBC) || micromamba create -q -y -p $(GLIBC) -c conda-forge sysroot_$(CONDA_PLATFORM)=2.28
	$(MAKE) wheel CC="$(CC) --sysroot=$(SYSROOT) -B$(SYSROOT)/usr/lib64"

test-python: python
	ruff check
	ruff format --check
	mypy
	PYTHONPATH=python $(PYTHON) -m pytest python/tests

test-python-gpu: python
	GPUMEM_TEST_GPU=1 PYTHONPATH=python $(PYTHON) -m pytest python/tests
