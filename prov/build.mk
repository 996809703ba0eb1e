# The provider, its unit tests and the objects of its fuzzer. native.mk includes this.

PROVIDER_SOURCES := $(filter-out prov/test/%,$(call below,prov,*.c))
PROVIDER := $(call objects,$(PROVIDER_SOURCES))

all: $(OUT)/provider/libsrd-fi.so $(OUT)/include/fi_ext_srd.h

build/prov/% $(OUT)/provider/%: private FLAGS += $(TUNING)

# Its run path gives way to libraries that are loaded already, so it serves whichever libfabric opens it.
PROVIDER_LIBRARIES := $(STACK_FOLDERS:%=-L%) $(STACK_LIBRARIES) -Wl,--enable-new-dtags -lfabric -libverbs -lefa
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

# These have the provider on cards that are only memory.
STATIONS := $(filter-out %/cards.o,$(PROVIDER)) build/prov/test/station.o build/prov/test/memory_card.o
STATION_LIBRARIES := -Wl,--wrap=clock_gettime,--wrap=getrandom $(PROVIDER_LIBRARIES)
$(patsubst %,build/prov/test/%_test,calls cq matching ordering): %: %.o $(STATIONS)
	$(call say,LD)
	@$(LINK) -o $@ $^ -lcmocka $(STATION_LIBRARIES)

receive_FUZZER := build/prov/test/receive_fuzzer.o $(STATIONS)
receive_FUZZER_LIBRARIES := $(STATION_LIBRARIES)

.PHONY: sanitized
