# The fuzzers, as build/fuzz/NAME. ci/fuzz calls this once the stack is there.

include native.mk
.DEFAULT_GOAL := fuzzers

# Not position-independent, since older sanitizers cannot start where newer kernels put such a program.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=undefined
FUZZ_COMPILE = clang $(FLAGS) -O1 -gline-tables-only -fno-omit-frame-pointer -fno-pie $(SANITIZE)

FUZZERS := build/fuzz/receive build/fuzz/wqe build/fuzz/uverbs
fuzzers: $(FUZZERS)

# A harness gets no counters: its own branches are nothing to explore.
build/fuzz/%.o: %.c fuzz.mk
	$(call say,CC)
	@$(FUZZ_COMPILE) $(if $(findstring /test/,$<),,-fsanitize=fuzzer-no-link) $(call includes,$<) -MMD -c -o $@ $<

# NAME_FUZZER lists a fuzzer's objects as the plain build names them.
instrumented = $(1:build/%=build/fuzz/%)
.SECONDEXPANSION:
$(FUZZERS): build/fuzz/%: $$(call instrumented,$$($$*_FUZZER))
	$(call say,LD)
	@clang -no-pie $(SANITIZE) -fsanitize=fuzzer -o $@ $^ $($*_FUZZER_LIBRARIES)

.PHONY: fuzzers
-include $(call below,build/fuzz/sim build/fuzz/prov,*.d)
