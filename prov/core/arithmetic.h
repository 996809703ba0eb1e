/* The operations of fi_atomic(3), on each datatype. */
#ifndef PROV_CORE_ARITHMETIC_H
#define PROV_CORE_ARITHMETIC_H

#include "util/basics.h"

#define SRD_MAX_ELEMENT_SIZE sizeof(long double _Complex)
/* The most that an application may pass to one call, in operands and compared values together. */
#define SRD_MAX_ATOMIC_SIZE 4096

enum srd_atomic_form { SRD_ATOMIC_PLAIN, SRD_ATOMIC_FETCH, SRD_ATOMIC_COMPARE };

/* The size of an element, or 0 if there is no such operation. The numbers may come from the wire. */
size_t srd_arithmetic_size(uint64_t datatype, uint64_t op, enum srd_atomic_form form);
/* Applies op to one element and gives its old value. Nothing need be aligned; unused operands may be NULL. */
void srd_arithmetic_apply(uint64_t datatype, uint64_t op, void *target, const void *operand, const void *compared,
			  void *before);

#endif
