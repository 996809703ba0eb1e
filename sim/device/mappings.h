/* This process's mappings, as the kernel lists them. Nothing here allocates, so a hook inside free() may ask. */
#ifndef SIM_DEVICE_MAPPINGS_H
#define SIM_DEVICE_MAPPINGS_H

#include <stdbool.h>
#include <stdint.h>

struct mapping {
	uint64_t start, end, offset;
	uint64_t device, inode; /* 0 for private anonymous memory */
	uint64_t page_size;	/* above the system's for hugetlbfs; 0 if the list does not say */
	bool readable, writable, shared;
	bool dont_fork; /* known only in a detailed list */
};

struct mapping_list {
	long fd;
	bool detailed, as_text;
	uint32_t taken, filled;
	char text[1024];
};

/* False if the process is out of descriptors. A detailed list is slow: the kernel walks the page tables for it. */
bool sim_mappings_open(struct mapping_list *list, bool detailed);
/* Finds the first mapping that ends above address. Each call must ask beyond the mapping that the last one found. */
bool sim_mappings_next(struct mapping_list *list, uint64_t address, struct mapping *mapping);
void sim_mappings_close(struct mapping_list *list);

/* 0 if the kernel would refuse to pin the range; otherwise the largest size of page that all of it has. */
uint64_t sim_mappings_pin_size(uint64_t address, uint64_t length, bool writable);

#endif
