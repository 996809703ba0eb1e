/* The operations of fi_atomic(3), on each datatype. */
#ifndef PROV_CORE_ARITHMETIC_H
#define PROV_CORE_ARITHMETIC_H

#include "util/basics.h"

enum atomic_form { ATOMIC_PLAIN, ATOMIC_FETCH, ATOMIC_COMPARE };

/* The size of an element, or 0 if there is no such operation. The numbers may come from the wire. */
size_t arithmetic_size(uint64_t datatype, uint64_t op, enum atomic_form form);
/* Applies it to one element, and gives the value before. Nothing need be aligned; unused operands may be NULL. */
void arithmetic_apply(uint64_t datatype, uint64_t op, void *target, const void *operand, const void *compared,
		      void *before);

#endif
