# The stand-ins for NVIDIA's libraries, and for nvidia-smi. sim/build.mk includes this.

ACCEL := $(OUT)/accel
ACCEL_LIBRARIES := $(addprefix $(ACCEL)/,libcuda.so.1 libcuda.so libcudart.so.12 libcudart.so.13 libnvidia-ml.so.1 \
	libgdrapi.so.2)
ACCEL_LINKS := $(addprefix $(ACCEL)/,libcudart.so libgdrapi.so)
accel_objects = $(patsubst %,build/sim/accel/%.o,$(1))

all: $(ACCEL_LIBRARIES) $(ACCEL_LINKS) $(ACCEL)/nvidia-smi

$(ACCEL)/libcuda.so.1 $(ACCEL)/libcuda.so: $(call accel_objects,$(addprefix cuda_,driver context memory pointer vmm copy queue))
$(ACCEL)/libcudart.so.12 $(ACCEL)/libcudart.so.13: $(ACCEL)/libcudart.so.%: build/sim/accel/cudart_%.o \
	$(call accel_objects,cuda_runtime cuda_properties) $(ACCEL)/libcuda.so.1
$(ACCEL)/libnvidia-ml.so.1: $(call accel_objects,nvml)
$(ACCEL)/libgdrapi.so.2: $(call accel_objects,gdrcopy)

# The run-time's symbols carry its soname as their version.
$(ACCEL)/libcudart.so.%: private ACCEL_FLAGS := -Wl,--default-symver
# A wheel turns a link into a copy, which would be a second driver with contexts of its own. A filter forwards each call.
$(ACCEL)/libcuda.so: private ACCEL_FLAGS := -Wl,--filter=libcuda.so.1

# The driver has a thread, which dlclose() must not unmap.
$(ACCEL_LIBRARIES):
	$(call say,LD)
	@rm -f $@ && $(LINK) -shared $(ACCEL_FLAGS) -Wl,-soname,$(@F),-Bsymbolic,-z,nodelete,-rpath,'$$ORIGIN' -o $@ $^

$(ACCEL)/libcudart.so: $(ACCEL)/libcudart.so.12
$(ACCEL)/libgdrapi.so: $(ACCEL)/libgdrapi.so.2
$(ACCEL_LINKS):
	@ln -sf $(<F) $@

# The libraries' calls to the model are resolved by the preloaded library.
$(ACCEL)/nvidia-smi: $(call accel_objects,nvidia_smi) $(ACCEL)/libnvidia-ml.so.1
	$(call say,LD)
	@$(LINK) -Wl,--allow-shlib-undefined,-rpath,'$$ORIGIN' -o $@ $^
