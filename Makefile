# make           build everything; the command is then .venv/bin/srdlab
# make demo      show a READ NACK and an FI_MORE batch, between upstream's provider and srd; find a planted bug
# make test      unit tests and the quick pytest suite, with every scenario on srd and a sample on upstream
# make test-all  every lane in ci/lanes that this machine can run; LANES='lint unit' chooses
# make test-long the lanes that take an hour: libfabric's own test runner, the provider's whole matrix, 10,000 seeds
# make fuzz      a short, seeded run of each fuzzer; FUZZ_SECONDS=600 runs each that long
# make coverage  line coverage of sim/ and prov/ under the unit tests and the quick suite
# make lint      formatters and linters; `make format` applies what they can fix
# make manual    the manual as a web site, and fi_srd(7), in build/manual
# make bench     the model and srd against their goals, with the results in build/; BENCH_FLAGS='latency rate' chooses,
#                and BASELINE=DIR/bin/srdlab names the release that the model's bandwidth is compared with
# make bench-all the same with every measure, and the sweeps as a plot
# make wheel     a self-contained manylinux_2_28 wheel, in dist/
# make install   the provider and the model's libraries, without Python, under DESTDIR and PREFIX
# make container-test   the scenarios in a container; DEBIAN=12 or 13, BASE=IMAGE, ENGINE=podman or docker
#
# STACK=/opt/amazon/efa uses that prefix's libfabric and rdma-core, if they are new enough.
# PYTHON= names the Python to use, and DEBIAN_MIRROR= where a system other than Debian gets the stack's sources.

PREFIX ?= /usr/local
VENV := .venv/bin
NEWER := .deps/libfabric-2.6
PYTEST := $(VENV)/pytest -n 2 $(PYTEST_FLAGS)

TEST_PACKAGES := libcmocka-dev elfutils gdb hwloc-nox iproute2 tshark openssh-client openssh-server valgrind
CLANG_PACKAGES := clang libclang-rt-dev llvm
LINT_PACKAGES := clang-format clang-tidy libclang-rt-dev libcmocka-dev lowdown shellcheck

C_FILES = $(shell find sim prov pytest -name '*.[ch]' -not -path 'pytest/srdlab/lib/*')
SCRIPTS = $(shell grep -rlE '^.(!.*sh$$| shellcheck shell=)' .ci ci containers pytest/srdlab --exclude-dir=lib --exclude='*.py*')

# Every scenario starts new interpreters, which would otherwise compile the package again if they may not write.
all: native $(VENV)/srdlab
	@$(VENV)/python -m compileall -q -x /test_ pytest/srdlab

# Each target checks for all of its packages at once, so that a user is given one command to run.
packages:
	@ci/packages build $(if $(filter test% fuzz coverage,$(MAKECMDGOALS)),$(TEST_PACKAGES) $(CLANG_PACKAGES)) \
		$(if $(filter lint format manual,$(MAKECMDGOALS)),$(LINT_PACKAGES)) $(if $(filter bench%,$(MAKECMDGOALS)),valgrind)

stack: packages
	@STACK="$(STACK)" ci/stack

native: stack
	@$(MAKE) --no-print-directory -j$$(nproc) -f native.mk

$(VENV)/srdlab: pyproject.toml setup.py pytest/build_ffi.py sim/include/srdlab.h sim/trace/format.h \
		pytest/hunt_driver/shared_state.h $(wildcard pytest/ffi/*) | native
	@echo "  PIP      srdlab and its tools, into .venv"
	@test -x $(VENV)/pip || "$$(ci/python)" -m venv .venv
	@$(VENV)/pip install --quiet --editable '.[dev]'
	@touch $@

install: native
	@ci/install "$(DESTDIR)$(PREFIX)"

wheel: packages
	@ci/wheel

demo: all
	@$(VENV)/srdlab demo

unit: all
	@$(MAKE) --no-print-directory -j$$(nproc) -f native.mk unit

test: unit
	$(PYTEST) -m 'not slow and not hours' pytest/tests

test-tools: all

sanitized: all
	@$(MAKE) --no-print-directory -j$$(nproc) -f native.mk sanitized

test-all:
	@ci/all-lanes $(LANES)

container-test:
	@containers/test $(or $(DEBIAN),13) $(PYTEST_FLAGS)

test-long: all
	@ci/runtimes
	$(PYTEST) -m hours --ignore pytest/tests/test_rxe.py

fuzz: all
	@$(VENV)/python -c 'import atheris' 2>/dev/null || $(VENV)/pip install --quiet 'atheris>=3'
	@ci/fuzz $(if $(FUZZ_SECONDS),--seconds $(FUZZ_SECONDS))

coverage: stack
	@ci/coverage

BENCH_GOALS := instructions latency rate idle-qps resends local bandwidth registration launch-instances trace-memory
bench-all: BENCH_GOALS := --plot build/bench.svg
bench-all: bench

bench: all
	@ci/runtimes libfabric-2.6
	@$(VENV)/srdlab bench $$(test -e $(NEWER)/.complete && echo --newer-libfabric $(NEWER)) --json build/bench.json \
		--markdown build/bench.md $(if $(BASELINE),--baseline "$(BASELINE)") $(or $(BENCH_FLAGS),$(BENCH_GOALS))

manual: all
	@$(VENV)/mkdocs build --quiet
	ci/man-page >build/manual/fi_srd.7

lint: all manual
	clang-format --dry-run --Werror $(C_FILES)
	@$(MAKE) --no-print-directory -j$$(nproc) -f native.mk tidy
	$(VENV)/python ci/layers.py prov sim
	shellcheck $(SCRIPTS)
	$(VENV)/ruff format --check .
	$(VENV)/ruff check .
	$(VENV)/mypy
	$(VENV)/lint-imports --no-cache

format: all
	clang-format -i $(C_FILES)
	$(VENV)/ruff format .
	$(VENV)/ruff check --fix .

clean:
	rm -rf build dist .venv pytest/srdlab/lib pytest/srdlab/*.so pytest/*.egg-info

.PHONY: all packages stack native install wheel demo unit test test-tools sanitized test-all container-test test-long fuzz coverage bench bench-all manual lint format clean
