/*
 * The two ways in which the kernel registers memory that the CPU cannot reach: a peer-memory client claims a pointer,
 * or the program passes a dmabuf.
 */
#ifndef SIM_UVERBS_PEER_MEMORY_H
#define SIM_UVERBS_PEER_MEMORY_H

#include <stdbool.h>
#include <stdint.h>

/* A dmabuf is a descriptor of a memfd with this name. Its file position marks where the exported range starts. */
#define DMABUF_MEMFD_NAME "srdlab-accel"
/* A dmabuf of several adjacent buffers is instead a memfd with this name, which holds a struct dmabuf_range. */
#define DMABUF_RANGE_NAME "srdlab-range"

struct dmabuf_range {
	uint64_t address, size;
	int64_t pid; /* whose addresses these are */
};

struct external_memory;

struct peer_memory {
	uint64_t address, size; /* as the program knows it */
	uint64_t backing;	/* where the card can reach its bytes */
};

/* Finds the client's buffer that holds address. False if there is none. */
typedef bool peer_memory_client(uint64_t address, struct peer_memory *memory);

/* A process has at most one client. */
void sim_peer_memory_register(peer_memory_client *find);
bool sim_peer_memory_find(uint64_t address, struct peer_memory *memory);

bool sim_dmabuf_is_valid(int fd);
/* Maps part of the exported range; the mapping keeps the memory alive. Returns 0 or an errno. */
int sim_dmabuf_map(int fd, uint64_t offset, uint64_t length, void **mapping);
/* The same for bytes at any offset, which the card is to write to. */
int sim_dmabuf_pin(int fd, uint64_t offset, uint64_t length, struct external_memory *memory);

#endif
