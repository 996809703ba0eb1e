# The C parts, built into the Python package. The Makefile and setup.py call this once the stack is there.
# Each part has its rules in a build.mk of its own.

OUT := pytest/srdlab/lib
# $(call for_prefixes,BEFORE,AFTER): a shell word for each prefix, whose path may hold spaces.
for_prefixes = $(1)"$(CURDIR)/.deps/stack$(2)" $(if $(STACK),$(1)"$(STACK)$(2)")
PREFIXES := $(call for_prefixes)

CFLAGS ?= -O2 -g
WERROR ?= -Werror
# The model and the provider cannot see each other's headers.
includes = $(if $(filter prov/%,$(1)),-Iprov -Iprov/include,-Isim -Isim/include -Iprov/include)
FLAGS := -std=gnu11 -D_GNU_SOURCE $(call for_prefixes,-isystem ,/include) \
	-Wall -Wextra -Wshadow -Wmissing-prototypes -Wno-unused-parameter $(WERROR)
COMPILE = $(CC) $(FLAGS) -fPIC -fvisibility=hidden $(CPPFLAGS) $(CFLAGS)
# Before glibc 2.34 these are libraries of their own, and a hook may be the only thing that needs one.
LINK = $(COMPILE) -Wl,--push-state,--no-as-needed -lpthread -ldl -lrt -Wl,--pop-state $(LDFLAGS)
RUN_PATH := -Wl,-rpath,
STACK_LIBRARIES := $(foreach option,-L $(RUN_PATH),$(call for_prefixes,$(option),/lib) $(if $(STACK),$(option)"$(STACK)/lib64"))

# The data paths reach across files. GCC's generic tuning clears small structs by the slow `rep stos`.
LTO ?= $(if $(findstring Free Software,$(shell $(CC) --version)),-flto=auto)
TUNING := $(LTO) -fno-plt -fno-tree-slp-vectorize $(if $(filter x86_64-%,$(shell $(CC) -dumpmachine)),-mtune=skylake)

# $(call below,FOLDER,PATTERN): the files that match, at any depth.
below = $(sort $(shell find $(1) -name '$(2)' 2>/dev/null))
objects = $(patsubst %.c,build/%.o,$(wildcard $(1)))
say = @mkdir -p $(@D) && printf '  %-8s %s\n' $(1) $@

all: $(OUT)/prefixes $(OUT)/sources

include sim/build.mk prov/build.mk pytest/build.mk

build/%.o: %.c $(filter %.mk,$(MAKEFILE_LIST))
	$(call say,CC)
	@$(COMPILE) $(call includes,$<) -MMD -c -o $@ $<

# An earlier build's dependency files may name a header that has since been renamed.
%.h: ;

# Tells the package where the stack's tools and libraries are.
$(OUT)/prefixes: FORCE
	@mkdir -p $(@D) && printf '%s\n' $(PREFIXES) | cmp -s - $@ || printf '%s\n' $(PREFIXES) >$@

# Tells one build from another, whichever compiler made it.
$(OUT)/sources: FORCE
	@mkdir -p $(@D) && cat $(call below,sim prov pytest/ffi pytest/programs pytest/hunt_driver,*.[ch]) | sha256sum >$@

unit: $(patsubst %.c,build/%,$(wildcard sim/test/*_test.c prov/test/*_test.c))
	@set -e; for test in $^; do timeout 120 $(EMULATOR) $$test; done

MPI_HEADERS := .deps/mpi-headers
# The sources in pytest/ffi are parts of one file that cffi writes, and do not compile alone.
tidy: $(addprefix tidy/,$(filter-out pytest/ffi/%,$(call below,sim prov pytest,*.c)))
tidy/%: FORCE | $(MPI_HEADERS)
	@echo "  TIDY     $*"
	@clang-tidy --quiet $* -- $(FLAGS) $(call includes,$*) -Ipytest/programs -isystem $(MPI_HEADERS) 2>/dev/null

# One test program includes mpi.h, which is no reason to install a whole MPI.
$(MPI_HEADERS):
	@rm -rf $@.new && mkdir -p $@.new && cd $@.new && apt-get -qq -o APT::Sandbox::User=$$(id -un) download libmpich-dev
	@dpkg-deb --extract $@.new/*.deb $@.new && mv $@.new/usr/include/*/mpich $@ && rm -r $@.new

.PHONY: all unit tidy FORCE
.SECONDARY:
-include $(call below,build/sim build/prov build/pytest,*.d)
