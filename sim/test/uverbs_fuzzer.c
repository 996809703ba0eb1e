/*
 * Fuzzes the decoding of the uverbs ioctl. The script makes good calls on two descriptors, with the handles that
 * earlier ones have returned, and alters their requests, attributes and headers. Each buffer is a heap block of exactly
 * the length that its attribute states; pointers stay valid, since only libibverbs makes them.
 *
 * A call that fails must leave the card's objects as they were, and closing the descriptors must free everything.
 */
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "test/fuzzing.h"
#include "uverbs/call.h"
#include "uverbs/peer_memory.h"

#define MAX_ATTRIBUTES 10
#define MAX_CHANNELS 4
#define DMABUF_FD 1000
#define DMABUF_SIZE (1L << 40)

/* The request that is being made. */
static struct call call;
static struct {
	struct ib_uverbs_ioctl_hdr header;
	struct ib_uverbs_attr attributes[MAX_ATTRIBUTES];
} message;
static void *blocks[MAX_ATTRIBUTES];

static uint32_t latest[OBJECT_KINDS]; /* handles */
static int channels[MAX_CHANNELS], channel_count;
static char memory[4096];

static bool find_peer_memory(uint64_t address, struct peer_memory *peer)
{
	*peer = (struct peer_memory){ .size = sizeof(memory), .backing = (uintptr_t)memory };
	return address < sizeof(memory);
}

/* Stands in for the accelerator, which needs a whole run. */
__attribute__((constructor)) static void offer_peer_memory(void)
{
	const int fd = memfd_create(DMABUF_MEMFD_NAME, 0);

	REQUIRE(!ftruncate(fd, DMABUF_SIZE) && dup2(fd, DMABUF_FD) == DMABUF_FD);
	close(fd);
	sim_peer_memory_register(find_peer_memory);
}

static void add_number(uint16_t id, uint64_t value)
{
	message.attributes[message.header.num_attrs++] =
		(struct ib_uverbs_attr){ .attr_id = id, .len = sizeof(value), .data = value };
}

/* With no bytes, it is for output. */
static void *add_buffer(uint16_t id, const void *bytes, size_t size, bool resizes)
{
	const size_t length = resizes ? take(1) : size;
	void *block = blocks[message.header.num_attrs] = calloc(length ?: 1, 1);
	struct ib_uverbs_attr *attribute = &message.attributes[message.header.num_attrs++];

	*attribute = (struct ib_uverbs_attr){ .attr_id = id, .len = length, .data = (uintptr_t)block };
	if (bytes)
		memcpy(length <= sizeof(attribute->data) ? &attribute->data : block, bytes, MIN(size, length));
	return length >= size ? block : NULL;
}

static void start_message(uint16_t object, uint16_t method)
{
	memset(&message, 0, sizeof(message));
	message.header = (struct ib_uverbs_ioctl_hdr){ .object_id = object, .method_id = method };
}

static struct ib_uverbs_modify_qp take_qp_change(uint8_t bits)
{
	static const uint32_t masks[8] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY,
	};

	return (struct ib_uverbs_modify_qp){
		.qp_handle = latest[OBJECT_QP],
		.attr_mask = IBV_QP_STATE | masks[bits % 8] | (bits & 8 ? IBV_QP_CUR_STATE : 0),
		.qp_state = bits % 8,
		.cur_qp_state = bits / 16,
		.port_num = 1,
	};
}

/* Fills in a good request, and gives the kind of object that it makes, if any. */
static enum object_kind prepare(uint32_t command, uint8_t bits)
{
	const uint64_t address = bits & 1 ? 0 : (uintptr_t)memory;

	switch (command) {
	case IB_USER_VERBS_CMD_GET_CONTEXT:
		call.driver_in.context.comp_mask = EFA_COMP_TX_BATCH;
		break;
	case IB_USER_VERBS_CMD_QUERY_PORT:
		call.in.query_port.port_num = 1;
		break;
	case IB_USER_VERBS_CMD_ALLOC_PD:
		return OBJECT_PD;
	case IB_USER_VERBS_CMD_REG_MR:
		call.in.reg_mr = (struct ib_uverbs_reg_mr){ 0,	     address,		sizeof(memory),
							    address, latest[OBJECT_PD], .access_flags = bits / 2 % 16 };
		return OBJECT_MR;
	case IB_USER_VERBS_CMD_CREATE_CQ:
		call.in.create_cq.legacy.cqe = DEPTH;
		call.in.create_cq.legacy.comp_channel = bits % 8 < channel_count ? channels[bits % 8] : -1;
		call.driver_in.cq = (struct efa_cq_cmd){ .entry_size = sizeof(struct cqe), .sub_cqs = 2 };
		return OBJECT_CQ;
	case IB_USER_VERBS_CMD_CREATE_QP:
		call.in.create_qp =
			(struct ib_uverbs_create_qp){ .pd_handle = latest[OBJECT_PD],
						      .send_cq_handle = latest[OBJECT_CQ],
						      .recv_cq_handle = latest[OBJECT_CQ],
						      .max_send_wr = DEPTH,
						      .qp_type = bits & 1 ? IBV_QPT_UD : EFA_QP_TYPE_DRIVER };
		call.driver_in.qp = (struct efa_qp_cmd){ .rq_ring_size = DEPTH * sizeof(struct rx_desc),
							 .sq_ring_size = DEPTH * WQE_SIZE };
		return OBJECT_QP;
	case IB_USER_VERBS_CMD_CREATE_AH:
		call.in.create_ah.pd_handle = latest[OBJECT_PD];
		call.in.create_ah.attr = (struct ib_uverbs_ah_attr){ .is_global = true, .port_num = 1 };
		memcpy(call.in.create_ah.attr.grh.dgid, sim_card_at(the_fabric->model, bits % NODES, 0)->gid, 16);
		return OBJECT_AH;
	case IB_USER_VERBS_CMD_MODIFY_QP:
		call.in.modify_qp = take_qp_change(bits);
		break;
	default:
		/* The others name an object, first or after the address for the response. */
		call.in.handle = call.in.destroy_qp.qp_handle = bits % 4;
	}
	return OBJECT_KINDS;
}

static size_t live_objects(void)
{
	size_t count = 0;

	for (enum object_kind kind = 0; kind < OBJECT_KINDS; kind++)
		for (uint32_t index = 0;
		     sim_object_next(the_fabric->model, sim_card_at(the_fabric->model, 0, 0), kind, &index);)
			count++;
	return count;
}

/* Leaves one attribute out, or gets the header wrong. */
static void damage_message(void)
{
	const uint8_t bits = take(1);

	if (bits % 4)
		message.attributes[bits / 4 % message.header.num_attrs].attr_id = UINT16_MAX;
	else if (bits & 4)
		message.header.length += bits / 8;
	else
		message.header.method_id = UINT16_MAX;
}

static int submit(struct uverbs_file *file, bool damages)
{
	const size_t size = sizeof(message.header) + message.header.num_attrs * sizeof(message.attributes[0]);
	const size_t objects_before = live_objects();
	struct qp *modified;
	void *copy;
	int error;

	message.header.length = size;
	if (damages)
		damage_message();
	copy = memcpy(malloc(size), &message, size);
	error = sim_uverbs_ioctl(&engines[0], file, copy, &modified);
	free(copy);
	REQUIRE(error >= 0 && (!error || live_objects() == objects_before));
	return error;
}

/* The lowest free descriptor is the one that a call will return, whether or not its response has room for it. */
static int next_descriptor(void)
{
	const int fd = eventfd(0, 0);

	close(fd);
	return fd;
}

static void write_command(struct uverbs_file *file, uint32_t command, uint8_t mutation)
{
	const enum object_kind made = prepare(command, take(1));
	const int fd = next_descriptor();
	const uint32_t *response;

	if (command == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL && channel_count == MAX_CHANNELS)
		return;
	if (mutation == 1 || mutation == 2)
		alter(&call.in, mutation == 1 ? sizeof(call.in.reg_mr) : sizeof(call.in));
	if (mutation == 3)
		alter(&call.driver_in, sizeof(call.driver_in));
	start_message(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE);
	add_number(UVERBS_ATTR_WRITE_CMD, command);
	add_buffer(UVERBS_ATTR_CORE_IN, &call.in, sizeof(call.in), mutation == 4);
	add_buffer(UVERBS_ATTR_UHW_IN, &call.driver_in, sizeof(call.driver_in), mutation == 5);
	response = add_buffer(UVERBS_ATTR_CORE_OUT, NULL, sizeof(call.out), mutation == 6);
	add_buffer(UVERBS_ATTR_UHW_OUT, NULL, sizeof(call.driver_out), mutation == 6);
	if (submit(file, mutation == 7))
		return;
	if (command == IB_USER_VERBS_CMD_GET_CONTEXT)
		close(fd);
	else if (command == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL)
		channels[channel_count++] = fd;
	else if (made != OBJECT_KINDS && response)
		latest[made] = *response;
}

static void register_dmabuf(struct uverbs_file *file, uint8_t mutation)
{
	struct dmabuf_cmd *cmd = &call.in.reg_dmabuf_mr;

	*cmd = (struct dmabuf_cmd){ .length = sizeof(memory), .pd_handle = latest[OBJECT_PD], .fd = DMABUF_FD };
	if (mutation && mutation < 6)
		alter(cmd, sizeof(*cmd));
	start_message(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR);
	add_number(UVERBS_ATTR_REG_DMABUF_MR_HANDLE, 0);
	add_number(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, cmd->pd_handle);
	add_number(UVERBS_ATTR_REG_DMABUF_MR_OFFSET, cmd->offset);
	add_number(UVERBS_ATTR_REG_DMABUF_MR_LENGTH, cmd->length);
	add_number(UVERBS_ATTR_REG_DMABUF_MR_IOVA, cmd->iova);
	add_number(UVERBS_ATTR_REG_DMABUF_MR_FD, cmd->fd);
	add_number(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, cmd->access);
	add_buffer(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, NULL, sizeof(uint32_t), mutation == 6);
	add_buffer(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, NULL, sizeof(uint32_t), false);
	submit(file, mutation == 7);
}

static void query_mr(struct uverbs_file *file, uint8_t mutation)
{
	bool has_handle;
	int error;

	start_message(UVERBS_OBJECT_MR, EFA_METHOD_QUERY_MR);
	add_number(EFA_ATTR_QUERY_MR_HANDLE, mutation == 1 ? take(4) : latest[OBJECT_MR]);
	add_buffer(EFA_ATTR_QUERY_MR_VALIDITY, NULL, sizeof(uint16_t), mutation == 6);
	error = submit(file, mutation == 7);
	has_handle = message.attributes[0].attr_id == EFA_ATTR_QUERY_MR_HANDLE;
	REQUIRE(error || has_handle);
}

static void create_external_cq(struct uverbs_file *file, uint8_t mutation)
{
	struct uverbs_buffer buffer = { .fd = DMABUF_FD, .length = sizeof(memory) };

	prepare(IB_USER_VERBS_CMD_CREATE_CQ, 0);
	if (mutation == 1)
		alter(&buffer, sizeof(buffer));
	if (mutation == 2)
		alter(&call.in.create_cq.legacy.cqe, sizeof(uint32_t));
	if (mutation == 3)
		alter(&call.driver_in.cq, sizeof(call.driver_in.cq));
	start_message(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE);
	add_number(UVERBS_ATTR_CREATE_CQ_CQE, call.in.create_cq.legacy.cqe);
	add_number(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, 0);
	add_number(CORE_ATTR_CQ_FD, buffer.fd);
	add_number(CORE_ATTR_CQ_OFFSET, buffer.address);
	add_number(CORE_ATTR_CQ_LENGTH, buffer.length);
	add_buffer(UVERBS_ATTR_UHW_IN, &call.driver_in, sizeof(call.driver_in), mutation == 5);
	add_buffer(UVERBS_ATTR_UHW_OUT, NULL, sizeof(call.driver_out), mutation == 6);
	submit(file, mutation == 7);
}

/* Its words are always in the dmabuf, since the card would write wherever an altered pointer leads. */
static void create_comp_cntr(struct uverbs_file *file, uint8_t mutation)
{
	start_message(CORE_OBJECT_COMP_CNTR, CORE_METHOD_COMP_CNTR_CREATE);
	add_number(CORE_ATTR_COMP_CNTR_HANDLE, 0);
	for (int entry = 0; entry < COMP_CNTR_ENTRIES; entry++) {
		struct uverbs_buffer buffer = { .fd = DMABUF_FD, .length = sizeof(uint64_t) };

		if (mutation == 1 + entry)
			alter(&buffer, sizeof(buffer));
		buffer.type = UVERBS_BUFFER_DMABUF;
		add_buffer(EFA_ATTR_COMP_CNTR_SUCCESSES + entry, &buffer, sizeof(buffer), mutation == 5 + entry);
	}
	submit(file, mutation == 7);
}

static void use_comp_cntr(struct uverbs_file *file, uint8_t mutation)
{
	const uint8_t bits = take(1), handle = bits / 4 % 4;

	if (bits % 4 < 2) {
		start_message(UVERBS_OBJECT_QP, CORE_METHOD_ATTACH_COMP_CNTR);
		add_number(CORE_ATTR_ATTACH_QP, latest[OBJECT_QP]);
		add_number(CORE_ATTR_ATTACH_COMP_CNTR, handle);
		add_number(CORE_ATTR_ATTACH_OPS, take(1));
	} else {
		start_message(CORE_OBJECT_COMP_CNTR,
			      bits % 2 ? CORE_METHOD_COMP_CNTR_DESTROY : CORE_METHOD_COMP_CNTR_MODIFY);
		add_number(CORE_ATTR_COMP_CNTR_HANDLE, handle);
		add_number(CORE_ATTR_COMP_CNTR_ENTRY, bits / 16 % 4);
		add_number(CORE_ATTR_COMP_CNTR_OP, bits / 64);
		add_number(CORE_ATTR_COMP_CNTR_VALUE, take(4));
	}
	submit(file, mutation == 7);
}

static void make_call(struct uverbs_file *file, uint8_t choice, uint8_t mutation)
{
	static const uint32_t commands[] = {
		IB_USER_VERBS_CMD_GET_CONTEXT,
		IB_USER_VERBS_CMD_ALLOC_PD,
		IB_USER_VERBS_CMD_CREATE_CQ,
		IB_USER_VERBS_CMD_CREATE_QP,
		IB_USER_VERBS_CMD_MODIFY_QP,
		IB_USER_VERBS_CMD_MODIFY_QP,
		IB_USER_VERBS_CMD_REG_MR,
		IB_USER_VERBS_CMD_CREATE_AH,
		IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL,
		IB_USER_VERBS_CMD_QUERY_DEVICE,
		IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE,
		IB_USER_VERBS_CMD_QUERY_PORT,
		IB_USER_VERBS_CMD_QUERY_QP,
		IB_USER_VERBS_CMD_DEALLOC_PD,
		IB_USER_VERBS_CMD_DEREG_MR,
		IB_USER_VERBS_CMD_DESTROY_CQ,
		IB_USER_VERBS_CMD_DESTROY_QP,
		IB_USER_VERBS_CMD_DESTROY_AH,
	};
	static void (*const methods[])(struct uverbs_file *, uint8_t) = {
		register_dmabuf, query_mr, create_external_cq, create_comp_cntr, use_comp_cntr,
	};

	memset(&call, 0, sizeof(call));
	if (choice < ARRAY_SIZE(commands))
		write_command(file, commands[choice], mutation);
	else if (choice < ARRAY_SIZE(commands) + ARRAY_SIZE(methods))
		methods[choice - ARRAY_SIZE(commands)](file, mutation);
	else if (mutation)
		write_command(file, take(1), 0);
	else
		add_some_fault();
	for (size_t i = 0; i < MAX_ATTRIBUTES; i++) {
		free(blocks[i]);
		blocks[i] = NULL;
	}
}

static void close_file(int fd)
{
	sim_uverbs_file_release(&engines[0], sim_uverbs_file_find(fd));
	close(fd);
}

/* The lowest few, as bits. */
static uint64_t open_descriptors(void)
{
	uint64_t bits = 0;

	for (int fd = 0; fd < 8 * MAX_CHANNELS; fd++)
		bits |= (uint64_t)(fcntl(fd, F_GETFD) >= 0) << fd;
	return bits;
}

void play_script(void)
{
	const uint64_t open_before = open_descriptors();
	int fds[2];

	memset(latest, 0, sizeof(latest));
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++) {
		fds[i] = dup(the_fabric->fd);
		REQUIRE(!sim_uverbs_file_add(&engines[0], fds[i], sim_card_at(the_fabric->model, 0, 0), -1));
	}
	/* A context, a PD, a CQ and a QP to start from. */
	for (uint8_t choice = 0; choice < 4; choice++)
		make_call(sim_uverbs_file_find(fds[0]), choice, 0);
	while (script_has_more()) {
		const uint8_t choice = take(1) % 24, bits = take(1);

		make_call(sim_uverbs_file_find(fds[bits >= 224]), choice, bits & 8 ? bits % 8 : 0);
	}
	while (channel_count)
		close_file(channels[--channel_count]);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		close_file(fds[i]);
	REQUIRE(open_descriptors() == open_before);
}
