/* libgdrapi.so: GDRCopy 2.5, which gives the CPU a window on accelerator memory. Calls return 0 or an errno. */
#include <sys/mman.h>
#include <unistd.h>

#include "accel/cuda.h"

#define LIBRARY_HANDLE ((void *)0x5bd)

enum { MAJOR = 2, MINOR = 5, WRITE_COMBINED = 1 };

/* A handle is the address of one of these. */
struct pin {
	uint64_t address, size;
	int dmabuf;
	void *window;
};

struct pin_info {
	uint64_t address, size;
	uint32_t page_size;
	uint64_t unused_cycles;
	uint32_t unused_rate;
	unsigned int mapped : 1, write_combined : 1;
	int mapping_type;
};

static int pin_range(uint64_t address, size_t size, struct pin **handle)
{
	const uint64_t start = address - address % ACCEL_PAGE_SIZE;
	struct pin *pin = malloc(sizeof(*pin));
	int error;

	if (!pin)
		return ENOMEM;
	*pin = (struct pin){ .address = start, .size = align_up(address + size, ACCEL_PAGE_SIZE) - start };
	error = srdlab_accel_export_dmabuf(pin->address, pin->size, &pin->dmabuf);
	if (error)
		free(pin);
	else
		*handle = pin;
	return error;
}

static int open_window(struct pin *pin, void **window, size_t size)
{
	int error;

	if (pin->window || size > pin->size)
		return pin->window ? EAGAIN : EINVAL;
	error = srdlab_accel_map_dmabuf(pin->dmabuf, 0, pin->size, window);
	if (!error)
		pin->window = *window;
	return error;
}

static int close_window(struct pin *pin)
{
	if (!pin->window)
		return EINVAL;
	munmap(pin->window, pin->size);
	pin->window = NULL;
	return 0;
}

static int unpin(struct pin *pin)
{
	close_window(pin);
	close(pin->dmabuf);
	free(pin);
	return 0;
}

static int describe(const struct pin *pin, struct pin_info *info)
{
	const bool mapped = pin->window;

	*info = (struct pin_info){
		.address = pin->address,
		.size = pin->size,
		.page_size = ACCEL_PAGE_SIZE,
		.mapped = mapped,
		.write_combined = mapped,
		.mapping_type = mapped ? WRITE_COMBINED : 0,
	};
	return 0;
}

static int copy(const struct pin *pin, void *to, const void *from, size_t size)
{
	if (!pin->window)
		return EINVAL;
	memcpy(to, from, size);
	return 0;
}

EXPORT void *gdr_open(void);

void *gdr_open(void)
{
	return srdlab_accel_count() ? LIBRARY_HANDLE : NULL;
}

// clang-format off
ENTRY(gdr_close, (void *library), 0)
ENTRY(gdr_runtime_get_version, (int *major, int *minor), STORE(major, MAJOR) ?: STORE(minor, MINOR))
ENTRY(gdr_driver_get_version, (void *library, int *major, int *minor), gdr_runtime_get_version(major, minor))
ENTRY(gdr_pin_buffer, (void *library, uint64_t address, size_t size, uint64_t token, uint32_t space, struct pin **pin),
      pin_range(address, size, pin))
ENTRY(gdr_pin_buffer_v2, (void *library, uint64_t address, size_t size, uint32_t flags, struct pin **pin),
      pin_range(address, size, pin))
ENTRY(gdr_unpin_buffer, (void *library, struct pin *pin), unpin(pin))
ENTRY(gdr_get_info_v2, (void *library, const struct pin *pin, struct pin_info *info), describe(pin, info))
ENTRY(gdr_map, (void *library, struct pin *pin, void **window, size_t size), open_window(pin, window, size))
ENTRY(gdr_unmap, (void *library, struct pin *pin, void *window, size_t size), close_window(pin))
ENTRY(gdr_copy_to_mapping, (const struct pin *pin, void *to, const void *from, size_t size), copy(pin, to, from, size))
ENTRY(gdr_copy_from_mapping, (const struct pin *pin, void *to, const void *from, size_t size), copy(pin, to, from, size))
// clang-format on
