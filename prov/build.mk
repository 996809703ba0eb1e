# The provider, its unit tests and the objects of its fuzzer. native.mk includes this.

PROVIDER_SOURCES := $(filter-out prov/test/%,$(call below,prov,*.c))
PROVIDER := $(call objects,$(PROVIDER_SOURCES))

all: $(OUT)/provider/libsrd-fi.so $(OUT)/include/fi_ext_srd.h

build/prov/% $(OUT)/provider/%: private FLAGS += $(TUNING)

# The provider runs on its callers' stacks, which may be small. Link-time inlining decides a frame's final size.
STACK_LIMIT := -Wframe-larger-than=8192 -Wvla -Walloca
$(PROVIDER) $(PROVIDER:build/%=build/fuzz/%): private FLAGS += $(STACK_LIMIT)
$(OUT)/provider/% build/sanitized/%: private FLAGS += $(STACK_LIMIT)

# Its run path gives way to libraries that are loaded already, so it serves whichever libfabric opens it.
PROVIDER_LIBRARIES := $(STACK_LIBRARIES) -Wl,--enable-new-dtags -lfabric -libverbs -lefa
$(OUT)/provider/libsrd-fi.so: $(PROVIDER)
	$(call say,LD)
	@$(LINK) -shared -Wl,-z,defs,-z,nodelete -o $@ $^ $(PROVIDER_LIBRARIES)

$(OUT)/include/fi_ext_srd.h: prov/include/fi_ext_srd.h
	@install -D -m 644 $< $@

# The same under the sanitizers, for the tests.
sanitized: build/sanitized/address/libsrd-fi.so build/sanitized/thread/libsrd-fi.so
build/sanitized/%/libsrd-fi.so: $(call below,prov,*.[ch]) native.mk prov/build.mk
	$(call say,CC)
	@$(LINK) $(call includes,prov/) -O1 -fno-omit-frame-pointer -fsanitize=$*,undefined -fno-sanitize-recover=undefined \
		-shared -Wl,-z,nodelete -o $@ $(PROVIDER_SOURCES) $(PROVIDER_LIBRARIES)

build/prov/test/%_test: build/prov/test/%_test.o $(PROVIDER)
	$(call say,LD)
	@$(LINK) -o $@ $^ -lcmocka $(PROVIDER_LIBRARIES)

# These run the provider on the mock NIC.
MOCKED := $(filter-out %/nic/card.o,$(PROVIDER)) build/prov/test/fixture.o build/prov/test/mock_nic.o
MOCKED_LIBRARIES := -Wl,--wrap=clock_gettime,--wrap=getrandom $(PROVIDER_LIBRARIES)
$(patsubst %,build/prov/test/%_test,calls cq cuda errors identity matching ordering pacing): %: %.o $(MOCKED)
	$(call say,LD)
	@$(LINK) -o $@ $^ -lcmocka $(MOCKED_LIBRARIES)
build/prov/test/cuda_test: private MOCKED_LIBRARIES += -Wl,--wrap=dlopen,--wrap=dlsym

build/prov/test/rings_test: build/prov/test/rings_test.o build/prov/nic/efa/rings.o
	$(call say,LD)
	@$(LINK) -o $@ $^ -lcmocka -Wl,--wrap=dlsym

build/prov/test/verbs_test: $(patsubst %,build/prov/test/%.o,verbs_test mock_verbs mock_threads) \
		$(call objects,prov/nic/rc/*.c prov/util/*.c)
	$(call say,LD)
	@$(LINK) -o $@ $^ -lcmocka $(PROVIDER_LIBRARIES) \
		-Wl,--wrap=clock_gettime,--wrap=poll,--wrap=pthread_create,--wrap=pthread_join

receive_FUZZER := build/prov/test/receive_fuzzer.o $(MOCKED)
receive_FUZZER_LIBRARIES := $(MOCKED_LIBRARIES)

# An earlier build's dependency files may name a header that has since moved.
prov/%.h: ;

.PHONY: sanitized
