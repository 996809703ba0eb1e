/* The attributes of a uverbs ioctl: its inputs, and the room for its outputs. */
#ifndef SIM_UVERBS_ATTRIBUTES_H
#define SIM_UVERBS_ATTRIBUTES_H

#include <string.h>

#include "uverbs/call.h"

static inline struct ib_uverbs_attr *attribute_or_null(struct ib_uverbs_ioctl_hdr *header, uint16_t id)
{
	for (uint16_t i = 0; i < header->num_attrs; i++)
		if (header->attrs[i].attr_id == id)
			return &header->attrs[i];
	return NULL;
}

/* An absent attribute reads as empty, or as the handle of nothing, and swallows what is written to it. */
static inline struct ib_uverbs_attr *attribute(struct ib_uverbs_ioctl_hdr *header, uint16_t id)
{
	static struct ib_uverbs_attr absent;

	absent = (struct ib_uverbs_attr){ .data = UINT32_MAX };
	return attribute_or_null(header, id) ?: &absent;
}

static inline const uint8_t *input_bytes(const struct ib_uverbs_attr *input)
{
	return input->len <= sizeof(input->data) ? (const uint8_t *)&input->data : as_pointer(input->data);
}

/* Copies up to size bytes. False if the rest, which only a newer kernel would understand, is not all zero. */
static inline bool read_input(const struct ib_uverbs_attr *input, void *bytes, size_t size)
{
	memcpy(bytes, input_bytes(input), MIN(size, input->len));
	for (size_t i = size; i < input->len; i++)
		if (input_bytes(input)[i])
			return false;
	return true;
}

static inline void write_output(struct ib_uverbs_attr *output, const void *bytes, size_t size)
{
	if (!output->len)
		return;
	memset(as_pointer(output->data), 0, output->len);
	memcpy(as_pointer(output->data), bytes, MIN(size, output->len));
	output->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
}

/* invoke_write.c: the method that wraps the commands of the older write() interface. */
int sim_uverbs_invoke_write(struct call *call, struct ib_uverbs_ioctl_hdr *header);

#endif
