/*
 * getinfo_answers PROVIDER: asks fi_getinfo() one question for each line of standard input, and prints a line of JSON
 * with every field of every result. A question is a list of FIELD=NUMBER, or is "version=NUMBER no_hints=1".
 */
#include <inttypes.h>
#include <stdbool.h>

#include "checked.h"

// clang-format off
#define NUMBERS(X) \
	X(caps) X(mode) X(addr_format) X(src_addrlen) X(dest_addrlen) \
	X(tx_attr->caps) X(tx_attr->mode) X(tx_attr->op_flags) X(tx_attr->msg_order) X(tx_attr->comp_order) \
	X(tx_attr->inject_size) X(tx_attr->size) X(tx_attr->iov_limit) X(tx_attr->rma_iov_limit) X(tx_attr->tclass) \
	X(rx_attr->caps) X(rx_attr->mode) X(rx_attr->op_flags) X(rx_attr->msg_order) X(rx_attr->comp_order) \
	X(rx_attr->size) X(rx_attr->iov_limit) \
	X(ep_attr->type) X(ep_attr->protocol) X(ep_attr->protocol_version) X(ep_attr->max_msg_size) \
	X(ep_attr->msg_prefix_size) X(ep_attr->max_order_raw_size) X(ep_attr->max_order_war_size) \
	X(ep_attr->max_order_waw_size) X(ep_attr->mem_tag_format) X(ep_attr->tx_ctx_cnt) X(ep_attr->rx_ctx_cnt) \
	X(ep_attr->auth_key_size) \
	X(domain_attr->threading) X(domain_attr->control_progress) X(domain_attr->data_progress) \
	X(domain_attr->resource_mgmt) X(domain_attr->av_type) X(domain_attr->mr_mode) X(domain_attr->mr_key_size) \
	X(domain_attr->cq_data_size) X(domain_attr->cq_cnt) X(domain_attr->ep_cnt) X(domain_attr->tx_ctx_cnt) \
	X(domain_attr->rx_ctx_cnt) X(domain_attr->max_ep_tx_ctx) X(domain_attr->max_ep_rx_ctx) \
	X(domain_attr->max_ep_stx_ctx) X(domain_attr->max_ep_srx_ctx) X(domain_attr->cntr_cnt) \
	X(domain_attr->mr_iov_limit) X(domain_attr->caps) X(domain_attr->mode) X(domain_attr->auth_key_size) \
	X(domain_attr->max_err_data) X(domain_attr->mr_cnt) X(domain_attr->tclass) X(domain_attr->max_ep_auth_key) \
	X(domain_attr->max_group_id) X(fabric_attr->api_version)
#define NIC_NUMBERS(X) \
	X(nic->bus_attr->bus_type) X(nic->bus_attr->attr.pci.domain_id) X(nic->bus_attr->attr.pci.bus_id) \
	X(nic->bus_attr->attr.pci.device_id) X(nic->bus_attr->attr.pci.function_id) X(nic->link_attr->mtu) \
	X(nic->link_attr->speed) X(nic->link_attr->state)
#define TEXTS(X) \
	X(domain_attr->name) X(nic->device_attr->name) X(nic->device_attr->device_id) \
	X(nic->device_attr->device_version) X(nic->device_attr->vendor_id) X(nic->device_attr->driver) \
	X(nic->device_attr->firmware) X(nic->link_attr->address) X(nic->link_attr->network_type)
// clang-format on

static void print_bytes(const char *name, const unsigned char *bytes, size_t size)
{
	printf("\"%s\": \"", name);
	while (size--)
		printf("%02x", *bytes++);
	printf("\", ");
}

static void print_info(const struct fi_info *info)
{
	printf("{");
#define PRINT_NUMBER(field) printf("\"" #field "\": %" PRIu64 ", ", (uint64_t)info->field);
#define PRINT_TEXT(field) printf("\"" #field "\": \"%s\", ", info->field);
	NUMBERS(PRINT_NUMBER)
	NIC_NUMBERS(PRINT_NUMBER)
	TEXTS(PRINT_TEXT)
	/* Two fields that follow the struct of our headers: max_cntr_value and max_err_cntr_value. */
	if (FI_VERSION_GE(fi_version(), FI_VERSION(2, 5)))
		print_bytes("domain_attr->counter limits", (void *)(info->domain_attr + 1), 2 * sizeof(uint64_t));
	print_bytes("src_addr", info->src_addr, info->src_addrlen);
	print_bytes("dest_addr", info->dest_addr, info->dest_addrlen);
	printf("\"path\": \"%s\"}", info->ep_attr->type == FI_EP_DGRAM	      ? "dgram" :
				    strstr(info->fabric_attr->name, "direct") ? "direct" :
										"rdm");
}

static struct fi_info *any; /* for its fid_nic, which only a provider can make */

struct question {
	uint32_t version;
	uint64_t flags;
	const char *node;
	bool has_no_hints;
	struct fi_info hints;
};

static void set(struct question *question, const char *name, char *text)
{
	static unsigned char address[64] = { 0xfe, 0x80, 1 };
	const uint64_t value = strtoull(text, NULL, 0);
	struct fi_info *hints = &question->hints;

#define IF_NAMED(key, action) \
	if (!strcmp(name, key)) { \
		action; \
		return; \
	}
#define SET_NUMBER(field) IF_NAMED(#field, hints->field = value)
	IF_NAMED("dest_addrlen", (hints->dest_addr = address, hints->dest_addrlen = value))
	IF_NAMED("src_addrlen", (hints->src_addr = address, hints->src_addrlen = value))
	NUMBERS(SET_NUMBER)
	IF_NAMED("version", question->version = value)
	IF_NAMED("flags", question->flags = value)
	IF_NAMED("node", question->node = text)
	IF_NAMED("no_hints", question->has_no_hints = true)
	IF_NAMED("domain_attr->name", hints->domain_attr->name = text)
	IF_NAMED("fabric_attr->prov_name", hints->fabric_attr->prov_name = text)
	IF_NAMED("bus_id", (hints->nic = any->nic, any->nic->bus_attr->attr.pci.bus_id = value))
	IF_NAMED("tx_attr", hints->tx_attr = NULL)
	IF_NAMED("rx_attr", hints->rx_attr = NULL)
	IF_NAMED("ep_attr", hints->ep_attr = NULL)
	IF_NAMED("domain_attr", hints->domain_attr = NULL)
	check(-FI_EINVAL, name);
}

static void answer(char *line, const char *provider)
{
	struct question question = { .hints = { .tx_attr = &(struct fi_tx_attr){ 0 },
						.rx_attr = &(struct fi_rx_attr){ 0 },
						.ep_attr = &(struct fi_ep_attr){ 0 },
						.domain_attr = &(struct fi_domain_attr){ 0 },
						.fabric_attr = &(struct fi_fabric_attr){ 0 } } };
	struct fi_info *list = NULL;
	const char *separator = "";

	for (char *name; (name = strtok(line, "= \n")); line = NULL)
		set(&question, name, strtok(NULL, " \n"));
	fi_getinfo(question.version, question.node, NULL, question.flags,
		   question.has_no_hints ? NULL : &question.hints, &list);
	printf("[");
	for (const struct fi_info *info = list; info; info = info->next) {
		if (!strcmp(info->fabric_attr->prov_name, provider)) {
			printf("%s", separator);
			print_info(info);
			separator = ", ";
		}
	}
	printf("]\n");
	fi_freeinfo(list);
}

int main(int argc, char **argv)
{
	char line[4096];

	setenv("FI_PROVIDER", argv[1], 1);
	CHECK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, NULL, &any));
	while (fgets(line, sizeof(line), stdin))
		answer(line, argv[1]);
	return 0;
}
