/* slow_reader ROUNDS: on efa-direct, each round makes two completions, and all but the first read one before that. */
#include <stdlib.h>

#include "endpoint.h"

#define DEPTH 64

int main(int argc, char **argv)
{
	const struct endpoint_options options = { "efa", FI_VERSION(2, 0), .direct = true, .tuned = true };
	const long rounds = strtol(argv[1], NULL, 10);
	static struct fi_context2 contexts[DEPTH][2];
	static char bytes[2];
	struct endpoint_name name;
	struct endpoint self;
	struct fid_mr *mr;
	fi_addr_t address;

	load_libfabric();
	self = endpoint_open(endpoint_getinfo(&options));
	check("fi_cq_open", fi_cq_open(self.domain, &(struct fi_cq_attr){ .size = DEPTH, .format = FI_CQ_FORMAT_MSG },
				       &self.cq, NULL));
	self = endpoint_open_sharing_cq(&self);
	name = endpoint_getname(&self);
	address = endpoint_av_insert(&self, &name);
	check("fi_mr_reg", fi_mr_reg(self.domain, bytes, sizeof(bytes), FI_SEND | FI_RECV, 0, 0, 0, &mr, NULL));
	for (long round = 0; round < rounds && round < DEPTH; round++) {
		while (round && !endpoint_poll_cq(&self, "fi_cq_read"))
			;
		check("fi_recv", fi_recv(self.ep, &bytes[0], 1, fi_mr_desc(mr), FI_ADDR_UNSPEC, &contexts[round][0]));
		check("fi_send", fi_send(self.ep, &bytes[1], 1, fi_mr_desc(mr), address, &contexts[round][1]));
	}
	/* A control command lets the card finish first. */
	check("fi_mr_reg", fi_mr_reg(self.domain, bytes, sizeof(bytes), FI_SEND, 0, 0, 0, &mr, NULL));
	return 0;
}
