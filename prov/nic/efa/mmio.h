/* Ordering the CPU's accesses against a card's: to its write-combining memory, its doorbells, and rings in host memory.
 */
#ifndef PROV_NIC_EFA_MMIO_H
#define PROV_NIC_EFA_MMIO_H

#include <stdint.h>

#if defined(__x86_64__) && !defined(__ILP32__)
#define SRD_HAS_MMIO 1
/* x86 keeps cached loads in order, and cached stores ahead of a later uncached one. Only the compiler needs telling. */
#define SRD_DMA_READ_BARRIER ""
#define SRD_DMA_WRITE_BARRIER ""
#define SRD_WC_BARRIER "sfence"
#define SRD_FULL_BARRIER "mfence"
#elif defined(__aarch64__) && defined(__AARCH64EL__)
#define SRD_HAS_MMIO 1
/* A card is in the outer shareable domain, which C11's fences do not reach. */
#define SRD_DMA_READ_BARRIER "dmb oshld"
#define SRD_DMA_WRITE_BARRIER "dmb oshst"
#define SRD_WC_BARRIER "dsb st"
#define SRD_FULL_BARRIER "dsb sy"
#else
/* Other processors go through libefa. */
#define SRD_HAS_MMIO 0
#define SRD_DMA_READ_BARRIER ""
#define SRD_DMA_WRITE_BARRIER ""
#define SRD_WC_BARRIER ""
#define SRD_FULL_BARRIER ""
#endif

/* Earlier loads of what the card has written come before all later loads and stores. */
static inline void srd_dma_read_barrier(void)
{
	__asm__ volatile(SRD_DMA_READ_BARRIER ::: "memory");
}

/* The card sees earlier stores to host memory before a later doorbell. */
static inline void srd_dma_write_barrier(void)
{
	__asm__ volatile(SRD_DMA_WRITE_BARRIER ::: "memory");
}

/* Empties the write-combining buffers. No store of any kind crosses this barrier. */
static inline void srd_wc_barrier(void)
{
	__asm__ volatile(SRD_WC_BARRIER ::: "memory");
}

static inline void srd_full_barrier(void)
{
	__asm__ volatile(SRD_FULL_BARRIER ::: "memory");
}

static inline void srd_mmio_write32(volatile uint32_t *doorbell, uint32_t value)
{
	*doorbell = value;
}

/* Fills a 64-byte line upwards, each word once, so that the CPU can send the line as one PCIe write. */
static inline void srd_mmio_write_line(volatile uint64_t *line, const uint64_t words[8])
{
#pragma GCC unroll 8
	for (int i = 0; i < 8; i++)
		line[i] = words[i];
}

#endif
