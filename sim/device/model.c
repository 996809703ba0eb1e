#include "device/model.h"

#include <string.h>

#include "device/work_request.h"

uint64_t sim_model_magic(void)
{
	return mix(mix(mix(0x7372646c616231, sizeof(struct model)), sizeof(struct qp)), sizeof(struct work_request));
}

int sim_model_map(int fd, struct model **model)
{
	struct fabric *fabric = NULL;
	const int error = sim_fabric_map(fd, sim_model_magic(), &fabric);

	if (!error)
		*model = container_of(fabric, struct model, fabric);
	return error;
}

struct card *sim_card_at(struct model *model, uint32_t node, uint32_t nic)
{
	return node < model->fabric.node_count && nic < model->nics ? &model->cards[node * model->nics + nic] : NULL;
}

struct card *sim_card_by_gid(struct model *model, const uint8_t gid[16])
{
	uint32_t index = gid[14] << 8 | gid[15];

	if (index >= model->card_count || memcmp(gid, model->cards[index].gid, 16) != 0)
		return NULL;
	return &model->cards[index];
}
