/* Finding the cards that one of our drivers can work. */
#include <errno.h>
#include <pthread.h>

#include "core/provider.h"
#include "nic/nic.h"

static const struct nic_driver *const drivers[] = { &efa_driver, &verbs_driver };
static struct ibv_device **devices;
static struct card *first_card;

static bool describe(struct ibv_device *device, struct card *card)
{
	struct ibv_context *context = ibv_open_device(device);

	*card = (struct card){ .device = device };
	if (!context) {
		log_warning(FI_LOG_CORE, "cannot open %s: %s", device->name, strerror(errno));
		return false;
	}
	if (!ibv_query_device(context, &card->verbs) && !ibv_query_port(context, 1, &card->port))
		for (size_t i = 0; i < ARRAY_SIZE(drivers) && !card->driver; i++)
			if (drivers[i]->describe(context, card))
				card->driver = drivers[i];
	ibv_close_device(context);
	return card->driver;
}

static bool comes_before(const struct card *one, const struct card *other)
{
	return (one->is_stand_in - other->is_stand_in ?: strverscmp(one->device->name, other->device->name)) < 0;
}

static void find_cards(void)
{
	int count = 0;

	if (tunables.fork_safe && ibv_fork_init())
		log_warning(FI_LOG_CORE, "it is too late for FI_SRD_FORK_SAFE: memory has been registered already");
	devices = ibv_get_device_list(&count);
	for (int i = 0; i < count; i++) {
		struct card *card = malloc(sizeof(*card)), **place = &first_card;

		if (!card || !describe(devices[i], card)) {
			free(card);
			continue;
		}
		while (*place && comes_before(*place, card))
			place = &(*place)->next;
		card->next = *place;
		*place = card;
	}
}

const struct card *cards(void)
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

bool card_is_listed(const struct card *card, const struct card *first, bool is_asked_for_by_name)
{
	if (tunables.iface && *tunables.iface && strcmp(tunables.iface, "all") != 0)
		return is_among(card->device->name, tunables.iface);
	return card->is_stand_in == first->is_stand_in || is_asked_for_by_name;
}

void cards_forget(void)
{
	while (first_card) {
		struct card *card = first_card;

		first_card = card->next;
		free(card);
	}
	if (devices)
		ibv_free_device_list(devices);
	devices = NULL;
}

int nic_open(struct nic *nic, const struct card *card)
{
	int error;

	*nic = (struct nic){ .card = card, .context = ibv_open_device(card->device) };
	if (!nic->context)
		return -errno;
	nic->pd = ibv_alloc_pd(nic->context);
	if (nic->pd)
		return 0;
	error = -errno;
	ibv_close_device(nic->context);
	return error;
}

void nic_close(struct nic *nic)
{
	ibv_dealloc_pd(nic->pd);
	ibv_close_device(nic->context);
}
