# Go and make are enough for everything here but `lint`, which needs golangci-lint,
# and `test-gpu` and `bench`, which need a GPU.

TRACE    ?= trace/testdata/gpt2-train.trace.gz
FUZZTIME ?= 5m
GOOS     ?= $(shell go env GOOS)
GOARCH   ?= $(shell go env GOARCH)
DIST     ?= dist
LIB      ?= dist/lib
RELEASE  := gpumem-$(GOOS)-$(GOARCH)

.PHONY: lib run test test-race test-gpu lint bench fuzz dist

run:
	go run ./cmd/gpumem replay $(TRACE)

test:
	go test ./...

test-race:
	go test -race -short ./...

# One package at a time, since some tests measure the device's free memory.
test-gpu:
	GPUMEM_TEST_GPU=1 go test -count=1 -p 1 ./...

lint:
	go build ./...
	go vet ./...
	golangci-lint run ./...

bench:
	go run ./bench

fuzz:
	fuzz/run.sh $(FUZZTIME)

dist:
	mkdir -p $(DIST)/$(RELEASE)
	GOOS=$(GOOS) GOARCH=$(GOARCH) go build -trimpath -ldflags='-s -w' -o $(DIST)/$(RELEASE)/ ./cmd/gpumem
	cp LICENSE README.md CHANGELOG.md $(TRACE) $(DIST)/$(RELEASE)/
	tar -C $(DIST) -czf $(DIST)/$(RELEASE).tar.gz $(RELEASE)
	rm -r $(DIST)/$(RELEASE)

# The C interface: libgpumem.so and gpumem.h.
lib:
	CGO_ENABLED=1 go build -trimpath -buildmode=c-shared -ldflags='-s -w -extldflags=-Wl,-soname,libgpumem.so' -o $(LIB)/libgpumem.so ./cmd/libgpumem
	cp capi/gpumem.h $(LIB)/
