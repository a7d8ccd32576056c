# The commands that people type. CMakeLists.txt describes the build itself.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BUDGET ?= 128M
PROMPT ?= Why is the sky blue? Answer in two sentences.
# An interpreter that has tests/requirements.txt installed. By default one is set up in .venv.
PYTHON ?= .venv/bin/python
JOBS ?= $(shell nproc)

MAKEFLAGS += --no-print-directory
.PHONY: all run test test-arm lint clean build-packages test-packages

all:
	@test -f build/CMakeCache.txt || cmake -S . -B build || { rm -f build/CMakeCache.txt; exit 1; }
	@cmake --build build --target sluice-cli --parallel $(JOBS)

run: build-packages
	@$(MAKE) all
	build/sluice generate "$(MODEL)" --budget "$(BUDGET)" --prompt "$(PROMPT)" --max-tokens 200 --metrics

test: test-packages $(filter .venv/%,$(PYTHON))
	@scripts/test "$(PYTHON)" $(JOBS)

test-arm:
	@scripts/test-arm

lint: test-packages $(filter .venv/%,$(PYTHON))
	@scripts/packages clang-format clang-tidy
	@scripts/lint "$(PYTHON)" $(JOBS)

clean:
	rm -rf build build-sanitized build-threads build-arm

build-packages:
	@scripts/packages build-essential cmake pkg-config ca-certificates libjson-c-dev libpcre2-dev \
		libutf8proc-dev libcurl4-openssl-dev libssl-dev liburing-dev libxxhash-dev libmicrohttpd-dev

test-packages: build-packages
	@scripts/packages libcmocka-dev python3-venv

.venv/bin/python: .venv/installed | test-packages ;

.venv/installed: tests/requirements.txt | test-packages
	python3 -m venv .venv
	.venv/bin/pip install --quiet -r tests/requirements.txt
	@touch $@
