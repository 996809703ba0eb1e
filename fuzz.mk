# The fuzzers, as build/fuzz/NAME. ci/fuzz calls this once the stack is there.

include native.mk
.DEFAULT_GOAL := fuzzers

# Not position-independent, since older sanitizers cannot start where newer kernels put such a program.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=undefined
FUZZ_COMPILE = clang $(FLAGS) -O1 -gline-tables-only -fno-omit-frame-pointer -fno-pie $(SANITIZE)

instrumented = $(1:build/%=build/fuzz/%)
FUZZED_MODEL := build/sim/test/fuzzing.o $(MODEL)

fuzzers: build/fuzz/receive build/fuzz/wqe build/fuzz/uverbs

# A harness gets no counters: its own branches are nothing to explore.
build/fuzz/%.o: %.c fuzz.mk
	$(call say,CC)
	@$(FUZZ_COMPILE) $(if $(findstring /test/,$<),,-fsanitize=fuzzer-no-link) $(call includes,$<) -MMD -c -o $@ $<

build/fuzz/receive: $(call instrumented,build/prov/test/receive_fuzzer.o $(STATIONS))
build/fuzz/receive: LIBRARIES := $(STATION_LIBRARIES)
build/fuzz/wqe: $(call instrumented,build/sim/test/wqe_fuzzer.o $(FUZZED_MODEL))
build/fuzz/uverbs: $(call instrumented,build/sim/test/uverbs_fuzzer.o $(FUZZED_MODEL) $(call objects,sim/uverbs/*.c))
build/fuzz/receive build/fuzz/wqe build/fuzz/uverbs:
	$(call say,LD)
	@clang -no-pie $(SANITIZE) -fsanitize=fuzzer -o $@ $^ $(LIBRARIES)

.PHONY: fuzzers
-include $(wildcard build/fuzz/*/*/*.d)
