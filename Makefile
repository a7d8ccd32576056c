# The commands that people type. CMakeLists.txt describes the build itself.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BUDGET ?= 128M
PROMPT ?= Why is the sky blue? Answer in two sentences.
# An interpreter that has tests/requirements.txt installed. By default one is set up in .venv.
PYTHON ?= .venv/bin/python
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 600
TARGET := sluice-cli
PACKAGE_SETS := $(addsuffix -packages,build deb test lint fuzz arm ci)

MAKEFLAGS += --no-print-directory
.PHONY: all run install deb test test-gpu test-arm test-macos fuzz lint lint-style lint-c clean
.PHONY: $(PACKAGE_SETS)

all:
	@test -f build/CMakeCache.txt || cmake -S . -B build || { rm -f build/CMakeCache.txt; exit 1; }
	@cmake --build build --target $(TARGET) --parallel $(JOBS)

run: build-packages
	@$(MAKE) all
	build/sluice generate "$(MODEL)" --budget "$(BUDGET)" --prompt "$(PROMPT)" --max-tokens 200 --metrics

install: build-packages
	@$(MAKE) all TARGET=installed
	cmake --install build --prefix "$(PREFIX)" --strip

deb: deb-packages
	@$(MAKE) all TARGET=installed
	cd build && cpack

test: test-packages $(filter .venv/%,$(PYTHON))
	@scripts/test "$(PYTHON)" $(JOBS)

test-gpu: test-packages $(filter .venv/%,$(PYTHON))
	@scripts/test-gpu "$(PYTHON)" $(JOBS)

test-arm: arm-packages
	@scripts/test-arm

test-macos: test-packages $(filter .venv/%,$(PYTHON))
	@scripts/test-macos "$(PYTHON)" $(JOBS)

fuzz: fuzz-packages $(filter .venv/%,$(PYTHON))
	@scripts/fuzz "$(PYTHON)" $(JOBS) $(FUZZ_SECONDS) $(FUZZ)

lint: lint-style lint-c

lint-style: lint-packages $(filter .venv/%,$(PYTHON))
	@scripts/lint "$(PYTHON)"

lint-c: lint-packages
	@scripts/tidy $(JOBS)

clean:
	rm -rf build build-sanitized build-threads build-arm build-macos build-tidy build-fuzz

# Each set includes those that it needs, so that one run of the package manager installs it.
ifeq ($(shell uname),Darwin)
build_packages := cmake pkgconf json-c pcre2 utf8proc openssl@3 xxhash libmicrohttpd libedit
else
build_packages := build-essential cmake pkg-config ca-certificates libjson-c-dev libpcre2-dev libutf8proc-dev \
	libcurl4-openssl-dev libssl-dev liburing-dev libxxhash-dev libmicrohttpd-dev libedit-dev
endif
deb_packages := $(build_packages) dpkg-dev file
test_packages := $(deb_packages) libcmocka-dev python3-venv ccache git groff-base zsh fish chromium
lint_packages := $(test_packages) clang-format clang-tidy
fuzz_packages := $(test_packages) clang libclang-rt-dev
arm_packages := gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user libcmocka-dev:arm64
ci_packages := $(lint_packages) $(arm_packages)

$(PACKAGE_SETS): %-packages:
	@scripts/packages $($*_packages)

.venv/bin/python: .venv/installed | test-packages ;

.venv/installed: tests/requirements.txt tests/requirements-references.txt | test-packages
	python3 -m venv .venv
	.venv/bin/pip install --quiet -r tests/requirements.txt
	.venv/bin/pip install --quiet --no-deps -r tests/requirements-references.txt
	@touch $@
