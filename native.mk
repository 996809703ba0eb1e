# The C parts, built into the Python package. The Makefile and setup.py call this once the stack is there.
# Each part has its rules in a build.mk of its own.

OUT := pytest/srdlab/lib
PREFIXES := $(CURDIR)/.deps/stack $(STACK)

CFLAGS ?= -O2 -g
WERROR ?= -Werror
# The model and the provider cannot see each other's headers.
includes = $(if $(filter prov/%,$(1)),-Iprov -Iprov/include,-Isim -Isim/include -Iprov/include)
FLAGS := -std=gnu11 -D_GNU_SOURCE $(PREFIXES:%=-isystem %/include) \
	-Wall -Wextra -Wshadow -Wmissing-prototypes -Wno-unused-parameter $(WERROR)
COMPILE = $(CC) $(FLAGS) -fPIC -fvisibility=hidden $(CPPFLAGS) $(CFLAGS)
LINK = $(COMPILE) -pthread $(LDFLAGS)
STACK_FOLDERS := $(foreach prefix,$(PREFIXES),$(wildcard $(prefix)/lib $(prefix)/lib64))
STACK_LIBRARIES := $(foreach folder,$(STACK_FOLDERS),-Wl,-rpath,$(folder))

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
	@set -e; for test in $^; do timeout 120 $$test; done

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
