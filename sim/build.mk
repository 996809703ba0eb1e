# The model's libraries, its unit tests and the objects of its fuzzers. native.mk includes this.

DEVICE := $(call objects,sim/fabric/*.c sim/proto/*.c sim/trace/*.c sim/fault/*.c sim/device/*.c)
# The device with the control API.
MODEL := $(DEVICE) $(call objects,sim/control/*.c sim/tap/file.c)
DRIVER := $(call objects,sim/util/*.c sim/uverbs/*.c sim/preload/*.c sim/accel/memory.c)
# A deterministic run has its own shm_open().
VIRTUAL_DRIVER := $(filter-out %/shm_hook.o,$(DRIVER)) $(call objects,sim/virtual/*.c)
TAP := $(call objects,sim/tap/*.c sim/fault/*.c sim/proto/packets.c)

all: $(OUT)/libsrdlab.so $(OUT)/libsrdlab-preload.so $(OUT)/libsrdlab-tap.so $(OUT)/libsrdlab-sanitizer.so \
	$(OUT)/include/srdlab.h

ifneq ($(filter x86_64-%,$(shell $(CC) -dumpmachine)),)
all: $(OUT)/bin/srdlab-supervisor $(OUT)/libsrdlab-supervised.so
endif

include sim/accel/build.mk

# An old dependency file may name a header that has since moved.
sim/%.h: ;

# libc declares paths as never NULL, and yet programs pass NULL and expect EFAULT.
build/sim/preload/%.o: CFLAGS += -fno-delete-null-pointer-checks
# Of sim/preload, only the data path: LTO would merge the others' constructors, and drop their arguments.
$(MODEL) $(call objects,sim/preload/poll_hooks.c sim/preload/verbs_hooks.c sim/preload/ring_hooks.c) \
	$(OUT)/libsrdlab%: private FLAGS += $(TUNING)

$(OUT)/libsrdlab.so: $(MODEL)
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),-Bsymbolic,-z,defs -o $@ $^

$(OUT)/libsrdlab-preload.so: $(DRIVER)
$(OUT)/libsrdlab-supervised.so: $(VIRTUAL_DRIVER) $(call objects,sim/supervised/*.c)
$(OUT)/libsrdlab-preload.so $(OUT)/libsrdlab-supervised.so: $(DEVICE) sim/preload/exports.map
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),-z,defs,--version-script=sim/preload/exports.map -o $@ $(filter %.o,$^) -ldl

$(OUT)/libsrdlab-scheduler.so: $(MODEL) $(VIRTUAL_DRIVER) $(call objects,sim/scheduler/*.c)
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),-z,defs -o $@ $^ -ldl

$(OUT)/bin/srdlab-supervisor: $(DEVICE) $(call objects,sim/supervisor/*.c)
	$(call say,LD)
	@$(LINK) $(TUNING) -o $@ $^

$(OUT)/libsrdlab-tap.so: $(TAP) sim/tap/exports.map
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),-z,defs,--version-script=sim/tap/exports.map -o $@ $(filter %.o,$^) -ldl

$(OUT)/libsrdlab-sanitizer.so: $(call objects,sim/sanitizer/*.c sim/util/*.c)
	$(call say,LD)
	@$(LINK) -shared -Wl,-soname,$(@F),-z,defs,-z,initfirst -o $@ $^ -ldl

$(OUT)/include/srdlab.h: sim/include/srdlab.h
	@install -D -m 644 $< $@

build/sim/test/%_test: build/sim/test/%_test.o build/sim/test/bench.o $(MODEL)
	$(call say,LD)
	@$(LINK) -o $@ $^ -lcmocka
build/sim/test/lock_test: build/sim/preload/lock.o

wqe_FUZZER := build/sim/test/wqe_fuzzer.o build/sim/test/fuzzing.o $(MODEL)
uverbs_FUZZER := build/sim/test/uverbs_fuzzer.o build/sim/test/fuzzing.o $(MODEL) $(call objects,sim/uverbs/*.c)
