/* Checks what the stand-ins say of accelerator 1, through the structs and constants of NVIDIA's own headers. */
#if __has_include(<cuda_runtime_api.h>) && __has_include(<nvml.h>)
#include <cuda_runtime_api.h>
#include <err.h>
#include <nvml.h>
#include <string.h>

#define DEVICE 1
#define REQUIRE(condition) ((condition) ? (void)0 : errx(1, "not true: %s", #condition))

static int attribute(enum cudaDeviceAttr which)
{
	int value;

	REQUIRE(!cudaDeviceGetAttribute(&value, which, DEVICE));
	return value;
}

#define AGREE(field, which) REQUIRE(got.properties.field && (int)got.properties.field == attribute(which))

int main(void)
{
	struct {
		struct cudaDeviceProp properties;
		char after;
	} got;
	nvmlDevice_t device;
	nvmlPciInfo_t pci;
	int version;

	REQUIRE(!cudaRuntimeGetVersion(&version) && version / 1000 == CUDART_VERSION / 1000);
	memset(&got, 1, sizeof(got));
	REQUIRE(cudaGetDeviceProperties(&got.properties, 2) == cudaErrorInvalidDevice);
	REQUIRE(!cudaGetDeviceProperties(&got.properties, DEVICE));
	REQUIRE(got.after == 1 && !(&got.after)[-1]);
	REQUIRE(!strcmp(got.properties.name, "srdlab model accelerator") &&
		got.properties.totalGlobalMem == 80UL << 30);
	AGREE(warpSize, cudaDevAttrWarpSize);
	AGREE(maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock);
	AGREE(major, cudaDevAttrComputeCapabilityMajor);
	AGREE(multiProcessorCount, cudaDevAttrMultiProcessorCount);
	AGREE(canMapHostMemory, cudaDevAttrCanMapHostMemory);
	AGREE(pciBusID, cudaDevAttrPciBusId);
	AGREE(pciDomainID, cudaDevAttrPciDomainId);
	AGREE(asyncEngineCount, cudaDevAttrAsyncEngineCount);
	AGREE(unifiedAddressing, cudaDevAttrUnifiedAddressing);
	AGREE(canUseHostPointerForRegisteredMem, cudaDevAttrCanUseHostPointerForRegisteredMem);
	AGREE(hostRegisterSupported, cudaDevAttrHostRegisterSupported);
	AGREE(gpuDirectRDMASupported, cudaDevAttrGPUDirectRDMASupported);
	AGREE(gpuDirectRDMAFlushWritesOptions, cudaDevAttrGPUDirectRDMAFlushWritesOptions);

	REQUIRE(!nvmlInit() && !nvmlDeviceGetHandleByIndex(DEVICE, &device) && !nvmlDeviceGetPciInfo(device, &pci));
	REQUIRE((int)pci.bus == got.properties.pciBusID && !strcmp(pci.busId, "00000EFA:81:00.0"));
	return 0;
}
#endif
