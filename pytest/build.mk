# The programs that the Python package runs. native.mk includes this.

all: $(OUT)/bin/srdlab-reaper $(OUT)/bin/srdlab-transfer $(OUT)/bin/srdlab-workload $(OUT)/bin/srdlab-hunt-driver \
	$(OUT)/bin/srdlab-write-flag $(OUT)/libno-sleep.so

$(OUT)/bin/srdlab-reaper: build/pytest/programs/reaper.o
	$(call say,LD)
	@$(LINK) -o $@ $^

$(OUT)/bin/srdlab-transfer: build/pytest/programs/transfer.o
$(OUT)/bin/srdlab-workload: build/pytest/programs/workload.o
$(OUT)/bin/srdlab-write-flag: build/pytest/programs/write_flag.o
$(addprefix $(OUT)/bin/srdlab-,transfer workload write-flag): build/pytest/programs/endpoint.o build/pytest/programs/oob.o
	$(call say,LD)
	@$(LINK) $(STACK_LIBRARIES) -Wl,--enable-new-dtags -o $@ $^ -ldl

$(OUT)/libno-sleep.so: build/pytest/programs/no_sleep.o
	$(call say,LD)
	@$(LINK) -shared -o $@ $^

# A run preloads the scheduler's library, so the workload driver needs no run path to it.
$(OUT)/bin/srdlab-hunt-driver: $(call objects,pytest/hunt_driver/*.c) $(OUT)/libsrdlab-scheduler.so
	$(call say,LD)
	@$(LINK) $(STACK_LIBRARIES) -Wl,--enable-new-dtags -o $@ $^ -ldl
