# The C parts, built into the Python package. The Makefile and setup.py call this once the stack is there.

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

objects = $(patsubst %.c,build/%.o,$(wildcard $(1)))
MODEL := $(call objects,sim/fabric/*.c sim/device/*.c sim/fault/*.c sim/trace/*.c)
TAP := $(call objects,sim/tap/*.c sim/fault/rule.c sim/device/packets.c)
DRIVER := $(call objects,sim/uverbs/*.c sim/preload/*.c sim/accel/memory.c)
LOCKSTEP := $(filter-out %/ticker.o,$(DRIVER)) $(call objects,sim/lockstep/*.c)
PROVIDER_SOURCES := $(filter-out prov/test/%,$(wildcard prov/*/*.c))
PROVIDER := $(call objects,$(PROVIDER_SOURCES))
UNIT_TESTS := $(patsubst %.c,build/%,$(wildcard sim/test/*_test.c prov/test/*_test.c))
ACCEL := $(addprefix $(OUT)/accel/,libcuda.so.1 libcuda.so libnvidia-ml.so.1 libcudart.so.12 libcudart.so.13 libcudart.so \
	libgdrapi.so.2 libgdrapi.so)

all: $(OUT)/libsrdlab.so $(OUT)/libsrdlab-preload.so $(OUT)/libsrdlab-tap.so $(OUT)/include/srdlab.h \
	$(OUT)/provider/libsrd-fi.so $(OUT)/include/fi_ext_srd.h $(ACCEL) $(OUT)/prefixes \
	$(OUT)/bin/srdlab-keeper $(OUT)/bin/srdlab-transfer $(OUT)/bin/srdlab-workload $(OUT)/bin/srdlab-actor \
	$(OUT)/libno-sleep.so

say = @mkdir -p $(@D) && printf '  %-8s %s\n' $(1) $@

# libc declares paths as never NULL, and yet programs pass NULL and expect EFAULT.
build/sim/preload/%.o: CFLAGS += -fno-delete-null-pointer-checks
# The data paths reach across files. GCC's generic tuning clears small structs by the slow `rep stos`.
LTO ?= $(if $(findstring Free Software,$(shell $(CC) --version)),-flto=auto)
TUNING := $(LTO) -fno-plt -fno-tree-slp-vectorize $(if $(filter x86_64-%,$(shell $(CC) -dumpmachine)),-mtune=skylake)
# Not sim/preload: LTO would merge its constructors, and drop their arguments.
$(MODEL) build/prov/% $(OUT)/provider/% $(OUT)/libsrdlab%: private FLAGS += $(TUNING)
build/%.o: %.c native.mk
	$(call say,CC)
	@$(COMPILE) $(call includes,$<) -MMD -c -o $@ $<

$(OUT)/libsrdlab.so: $(MODEL) build/sim/tap/file.o
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),-Bsymbolic,-z,defs -o $@ $^

$(OUT)/libsrdlab-preload.so: $(MODEL) $(DRIVER) sim/preload/exports.map
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),-z,defs,--version-script=sim/preload/exports.map -o $@ $(filter %.o,$^) -ldl

$(OUT)/libsrdlab-lockstep.so: $(MODEL) $(LOCKSTEP)
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),-z,defs -o $@ $^ -ldl

$(OUT)/libsrdlab-tap.so: $(TAP) sim/tap/exports.map
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),-z,defs,--version-script=sim/tap/exports.map -o $@ $(filter %.o,$^) -ldl

# Its run path gives way to libraries that are loaded already, so it serves whichever libfabric opens it.
PROVIDER_LIBRARIES := $(STACK_FOLDERS:%=-L%) $(STACK_LIBRARIES) -Wl,--enable-new-dtags -lfabric -libverbs -lefa
$(OUT)/provider/libsrd-fi.so: $(PROVIDER)
	$(call say,LD)
	@$(LINK) -shared -Wl,-z,defs,-z,nodelete -o $@ $^ $(PROVIDER_LIBRARIES)

# The same under the sanitizers, for the tests: build/sanitized/address/libsrd-fi.so, and thread.
build/sanitized/%/libsrd-fi.so: $(wildcard prov/*/*.[ch]) native.mk
	$(call say,CC)
	@$(LINK) $(call includes,prov/) -O1 -fno-omit-frame-pointer -fsanitize=$*,undefined -fno-sanitize-recover=undefined \
		-shared -Wl,-z,nodelete -o $@ $(PROVIDER_SOURCES) $(PROVIDER_LIBRARIES)

$(OUT)/include/srdlab.h: sim/include/srdlab.h
$(OUT)/include/fi_ext_srd.h: prov/include/fi_ext_srd.h
$(OUT)/include/srdlab.h $(OUT)/include/fi_ext_srd.h:
	@install -D -m 644 $< $@

# The run-time's symbols carry its soname as their version.
$(OUT)/accel/libcuda.so.1: build/sim/accel/cuda_driver.o build/sim/accel/cuda_vmm.o
$(OUT)/accel/libgdrapi.so.2: build/sim/accel/gdrcopy.o
$(OUT)/accel/libnvidia-ml.so.1: build/sim/accel/nvml.o
$(OUT)/accel/libcudart.so.12 $(OUT)/accel/libcudart.so.13: build/sim/accel/cuda_runtime.o
$(filter-out %.so,$(ACCEL)):
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),--default-symver -o $@ $^ -ldl

$(OUT)/accel/libcuda.so: $(OUT)/accel/libcuda.so.1
$(OUT)/accel/libcudart.so: $(OUT)/accel/libcudart.so.12
$(OUT)/accel/libgdrapi.so: $(OUT)/accel/libgdrapi.so.2
$(filter %.so,$(ACCEL)):
	@ln -sf $(<F) $@

$(OUT)/bin/srdlab-keeper: build/pytest/programs/keeper.o
	$(call say,LD)
	@$(LINK) -o $@ $^

$(OUT)/bin/srdlab-transfer $(OUT)/bin/srdlab-workload: $(OUT)/bin/srdlab-%: build/pytest/programs/%.o \
		build/pytest/programs/link.o build/pytest/programs/party.o
	$(call say,LD)
	@$(LINK) $(STACK_LIBRARIES) -Wl,--enable-new-dtags -o $@ $^ -ldl

$(OUT)/libno-sleep.so: build/pytest/programs/no_sleep.o
	$(call say,LD)
	@$(LINK) -shared -o $@ $^

# A run preloads the library, so the actor needs no path to it.
$(OUT)/bin/srdlab-actor: $(call objects,pytest/actor/*.c) $(OUT)/libsrdlab-lockstep.so
	$(call say,LD)
	@$(LINK) $(STACK_LIBRARIES) -Wl,--enable-new-dtags -o $@ $^ -ldl

# Tells the package where the stack's tools and libraries are.
$(OUT)/prefixes: FORCE
	@mkdir -p $(@D) && printf '%s\n' $(PREFIXES) | cmp -s - $@ || printf '%s\n' $(PREFIXES) >$@

build/sim/test/%_test: build/sim/test/%_test.o build/sim/test/bench.o $(MODEL)
	$(call say,LD)
	@$(LINK) -o $@ $^ -lcmocka

build/prov/test/%_test: build/prov/test/%_test.o $(PROVIDER)
	$(call say,LD)
	@$(LINK) -o $@ $^ -lcmocka $(PROVIDER_LIBRARIES)

# These have the provider on cards that are only memory.
STATIONS := $(filter-out %/cards.o,$(PROVIDER)) build/prov/test/station.o build/prov/test/memory_card.o
STATION_LIBRARIES := -Wl,--wrap=clock_gettime,--wrap=getrandom $(PROVIDER_LIBRARIES)
$(patsubst %,build/prov/test/%_test,calls cq matching ordering): %: %.o $(STATIONS)
	$(call say,LD)
	@$(LINK) -o $@ $^ -lcmocka $(STATION_LIBRARIES)

sanitized: build/sanitized/address/libsrd-fi.so build/sanitized/thread/libsrd-fi.so

unit: $(UNIT_TESTS)
	@set -e; for test in $^; do timeout 120 $$test; done

MPI_HEADERS := .deps/mpi-headers
TIDY := $(addprefix tidy/,$(wildcard sim/*/*.c prov/*/*.c pytest/actor/*.c pytest/programs/*.c pytest/tests/programs/*.c))
tidy: $(TIDY)
tidy/%: FORCE | $(MPI_HEADERS)
	@echo "  TIDY     $*"
	@clang-tidy --quiet $* -- $(FLAGS) $(call includes,$*) -isystem $(MPI_HEADERS) 2>/dev/null

# One test program includes mpi.h, which is no reason to install a whole MPI.
$(MPI_HEADERS):
	@rm -rf $@.new && mkdir -p $@.new && cd $@.new && apt-get -qq -o APT::Sandbox::User=$$(id -un) download libmpich-dev
	@dpkg-deb --extract $@.new/*.deb $@.new && mv $@.new/usr/include/*/mpich $@ && rm -r $@.new

.PHONY: all sanitized unit tidy FORCE
.SECONDARY:
-include $(wildcard build/*/*/*.d)
