/* Finding the cards that one of our back ends supports. */
#include <errno.h>
#include <pthread.h>

#include "nic/nic.h"
#include "util/log.h"
#include "util/tunables.h"

static const struct srd_nic_ops *const back_ends[] = { &srd_efa_ops, &srd_rc_ops };
static struct ibv_device **devices;
static struct srd_card *first_card;

static bool describe(struct ibv_device *device, struct srd_card *card)
{
	struct ibv_context *context = ibv_open_device(device);

	*card = (struct srd_card){ .device = device };
	if (!context) {
		srd_warn(FI_LOG_CORE, "cannot open %s: %s", device->name, strerror(errno));
		return false;
	}
	if (!ibv_query_device(context, &card->dev_attr) && !ibv_query_port(context, 1, &card->port))
		for (size_t i = 0; i < ARRAY_SIZE(back_ends) && !card->ops; i++)
			if (back_ends[i]->describe(context, card))
				card->ops = back_ends[i];
	ibv_close_device(context);
	return card->ops;
}

static bool comes_before(const struct srd_card *one, const struct srd_card *other)
{
	return (one->is_fallback - other->is_fallback ?: strverscmp(one->device->name, other->device->name)) < 0;
}

static void find_cards(void)
{
	int count = 0;

	if (srd_tunables.fork_safe && ibv_fork_init())
		srd_warn(FI_LOG_CORE, "it is too late for FI_SRD_FORK_SAFE: memory has been registered already");
	devices = ibv_get_device_list(&count);
	for (int i = 0; i < count; i++) {
		struct srd_card *card = malloc(sizeof(*card)), **link = &first_card;

		if (!card || !describe(devices[i], card)) {
			free(card);
			continue;
		}
		while (*link && comes_before(*link, card))
			link = &(*link)->next;
		card->next = *link;
		*link = card;
	}
}

const struct srd_card *srd_card_list(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, find_cards);
	return first_card;
}

static bool is_among(const char *name, const char *list)
{
	for (size_t length; *list; list += length + (list[length] == ',')) {
		length = strcspn(list, ",");
		if (length == strlen(name) && !strncmp(list, name, length))
			return true;
	}
	return false;
}

bool srd_card_is_listed(const struct srd_card *card, const struct srd_card *first, bool is_asked_for_by_name)
{
	if (srd_tunables.iface && *srd_tunables.iface && strcmp(srd_tunables.iface, "all") != 0)
		return is_among(card->device->name, srd_tunables.iface);
	return card->is_fallback == first->is_fallback || is_asked_for_by_name;
}

void srd_card_list_free(void)
{
	while (first_card) {
		struct srd_card *card = first_card;

		first_card = card->next;
		free(card);
	}
	if (devices)
		ibv_free_device_list(devices);
	devices = NULL;
}

int srd_nic_open(struct srd_nic *nic, const struct srd_card *card)
{
	int error;

	*nic = (struct srd_nic){ .card = card, .context = ibv_open_device(card->device) };
	if (!nic->context)
		return -errno;
	nic->pd = ibv_alloc_pd(nic->context);
	if (nic->pd)
		return 0;
	error = -errno;
	ibv_close_device(nic->context);
	return error;
}

void srd_nic_close(struct srd_nic *nic)
{
	ibv_dealloc_pd(nic->pd);
	ibv_close_device(nic->context);
}
