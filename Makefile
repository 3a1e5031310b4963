# `make help` lists the targets. docs/development.md explains them.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := build
.NOTPARALLEL:

# Everything is compiled one way, and a second way for the race detector, so the build cache is shared.
export CGO_ENABLED := 0
export GOFLAGS := $(filter-out -trimpath,$(GOFLAGS)) -trimpath
# Debian keeps nft and mkfs.ext4 off an ordinary user's PATH.
export PATH := $(CURDIR)/.tools:$(CURDIR)/.tools/go/bin:$(PATH):/usr/local/go/bin:/usr/sbin:/sbin

# More arguments for `go test`, such as TESTFLAGS='-run Leader -v'.
TESTFLAGS ?=
# More arguments for `devcluster up` in `make dev`.
UPFLAGS ?=
# For `make chaos`: seeds, separated by commas, and how long each is given faults, such as 3m.
SEED ?=
DURATION ?= 10m
# How long `make fuzz` runs each target, and a regular expression for the targets' names.
FUZZTIME ?= 30s
FUZZ ?= .
# The version to build as, such as 1.2.3. It is also the images' tag.
VERSION ?=
# Where `make images` pushes, and more arguments for it, such as IMAGEFLAGS='--ca-file ca.crt'.
REGISTRY ?=
IMAGEFLAGS ?=
PREFIX ?= /usr/local
export REGISTRY PREFIX DESTDIR

AS_ROOT := $(CURDIR)/scripts/as-root
# `make lint` runs go vet. Here it would analyse every dependency again for each kind of build.
TEST := go test -vet=off
GENERATORS := .tools/buf .tools/protoc-gen-go .tools/protoc-gen-go-grpc .tools/controller-gen

.PHONY: help setup build images dist install dev test unit simulation integration e2e fuzz chaos-short chaos chaos-long chaos-outages bench generate baseline lint clean

help: ## List the targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

setup: ## Install the system packages that are missing
	@scripts/setup

build: setup ## Build bin/* and the VM bundle in lib/vmpool/bundle
	@echo "==> Building bin/*"
	go build -ldflags '-s -w$(if $(VERSION), -X github.com/vmpool/vmpool/internal/version.Version=$(VERSION))' -o bin/ ./cmd/...
	@echo "==> Building the VM bundle"
	bin/vmpool-build bundle --guest bin/guest --out lib/vmpool/bundle

images: build ## Build the chart's images and push them to REGISTRY
	@[ -n "$$REGISTRY" ] || { echo "Name a registry: make images REGISTRY=registry.example.com/vmpool" >&2; exit 2; }
	bin/vmpool-build images --registry "$$REGISTRY" $(IMAGEFLAGS)

dist: build ## Build hostd's tarball and Debian package, and the packaged chart, in dist/
	bin/vmpool-build dist --out dist

install: build ## Install the programs, the kubectl plugin, the VM bundle and the systemd unit under PREFIX
	bin/vmpool-build install --prefix "$$PREFIX" --destdir "$$DESTDIR"

dev: build ## Start a dev cluster and run an example pod
	@echo "==> Starting the dev cluster"
	bin/devcluster up $(UPFLAGS)
	@scripts/first-pod

test: unit simulation integration e2e chaos-short ## Run every test

unit: setup ## Run the tests that need no root, VM or cluster, with the race detector
	@echo "==> Unit tests"
	CGO_ENABLED=1 $(TEST) -race ./... $(TESTFLAGS)

simulation: setup ## Run the controller's logic under thousands of seeded schedules of faults
	@echo "==> Simulation"
	$(TEST) -run Simulation ./internal/pool/pods $(TESTFLAGS)

integration: setup ## Run the tests that need root, namespaces or a real VM
	@echo "==> Integration tests"
	$(TEST) -tags integration -exec "'$(AS_ROOT)'" -count 1 -p 2 -timeout 20m \
		$$(grep -rl --include='*_test.go' --exclude-dir='.?*' '^//go:build integration' . | xargs dirname | sort -u) $(TESTFLAGS)

e2e: build ## Run the end-to-end tests on dev clusters
	@echo "==> End-to-end tests"
	$(TEST) -tags e2e -exec "'$(AS_ROOT)'" -count 1 -timeout 60m -v ./test/e2e $(TESTFLAGS)

CHAOS := $(TEST) -tags chaos -exec "'$(AS_ROOT)'" -count 1 -v

chaos-short: build ## Run a minute of faults on a dev cluster, and check the pool's promises
	@echo "==> A short chaos run"
	$(CHAOS) -timeout 20m -run TestShort ./test/chaos -seeds '$(SEED)' $(TESTFLAGS)

chaos: chaos-long chaos-outages ## Run every kind of fault for DURATION under each SEED, by default three new ones, then the outages

chaos-long: build ## Run only the seeded part of `make chaos`
	@echo "==> Long chaos runs"
	$(CHAOS) -timeout 0 -run TestLong ./test/chaos -seeds '$(SEED)' -duration '$(DURATION)' $(TESTFLAGS)

chaos-outages: build ## Run only the long outages of `make chaos`
	@echo "==> Outages"
	$(CHAOS) -timeout 0 -run TestOutage ./test/chaos $(TESTFLAGS)

fuzz: setup ## Run each fuzz target for FUZZTIME
	scripts/fuzz '$(FUZZTIME)' '$(FUZZ)' $(TESTFLAGS)

bench: build ## Measure starts, wakes, moves, failover and a large pool on dev clusters, and check the promised figures
	$(TEST) -tags e2e -exec "'$(AS_ROOT)'" -count 1 -timeout 90m -v ./test/bench $(TESTFLAGS)

generate: $(GENERATORS) ## Regenerate the protobuf code and the custom resource definitions
	scripts/generate .

baseline: .tools/buf ## Take additions to the protobuf files into the baseline that `make lint` holds them to
	scripts/baseline $(if $(UNRELEASED),--reset,--update)

lint: $(GENERATORS) .tools/golangci-lint ## Run go vet and golangci-lint, and check generated files and protobuf compatibility
	@echo "==> Checking generated files"
	scripts/generate --check
	scripts/baseline --check
	go mod tidy -diff
	@echo "==> Linting"
	go vet -tags integration,e2e,chaos ./...
	golangci-lint run --allow-serial-runners

.tools/%: tools/go.mod tools/go.sum | setup
	@echo "==> Building $*"
	go -C tools build -o ../$@ $$(go -C tools list tool | grep '/$*$$')
	@touch $@

clean: ## Take the dev cluster down, and delete what was built
	if [ -x bin/devcluster ]; then bin/devcluster down; fi
	if [ -d .chaos ]; then '$(AS_ROOT)' rm -rf .chaos; fi
	rm -rf bin lib dist .tools
