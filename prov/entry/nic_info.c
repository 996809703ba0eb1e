/* The fid_nic of an fi_info, by which MPI and NCCL find the card that is nearest to a CPU or a GPU. */
#include <arpa/inet.h>
#include <limits.h>
#include <stdio.h>

#include "entry/entry.h"

#define SHORT_TEXT 64

/* One allocation, so that copying and closing are trivial. */
struct nic_info {
	struct fid_nic nic;
	struct fi_device_attr device;
	struct fi_bus_attr bus;
	struct fi_link_attr link;
	char name[IBV_SYSFS_NAME_MAX], device_id[SHORT_TEXT], device_version[SHORT_TEXT], vendor_id[SHORT_TEXT];
	char driver[SHORT_TEXT], firmware[SHORT_TEXT], address[SHORT_TEXT], network_type[SHORT_TEXT];
};

static struct fid_nic *copy_of(const struct nic_info *original)
{
	struct nic_info *info = malloc(sizeof(*info));

	if (!info)
		return NULL;
	*info = *original;
	info->nic = (struct fid_nic){ original->nic.fid, &info->device, &info->bus, &info->link, NULL };
	info->device = (struct fi_device_attr){ info->name,	 info->device_id, info->device_version,
						info->vendor_id, info->driver,	  info->firmware };
	info->link.address = info->address;
	info->link.network_type = info->network_type;
	return &info->nic;
}

static int close_info(struct fid *fid)
{
	free(container_of(fid, struct nic_info, nic.fid));
	return 0;
}

static int control(struct fid *fid, int command, void *argument)
{
	struct fid_nic **copy = argument;

	if (command != FI_DUP)
		return -FI_ENOSYS;
	*copy = copy_of(container_of(fid, struct nic_info, nic.fid));
	return *copy ? 0 : -FI_ENOMEM;
}

static int append_text(const struct fid *fid, char *text, size_t size)
{
	const struct nic_info *info = container_of(fid, struct nic_info, nic.fid);
	const struct fi_pci_attr *pci = &info->bus.attr.pci;
	const size_t used = strnlen(text, size);

	snprintf(text + used, size - used,
		 "    nic:\n        name: %s\n        device_id: %s\n        driver: %s\n"
		 "        pci: %04x:%02x:%02x.%x\n        address: %s\n        mtu: %zu\n        speed: %zu\n",
		 info->name, info->device_id, info->driver, pci->domain_id, pci->bus_id, pci->device_id,
		 pci->function_id, info->address, info->link.mtu, info->link.speed);
	return 0;
}

static struct fi_ops nic_ops = {
	sizeof(nic_ops), close_info, SRD_NO_BIND, control, SRD_NO_OPS_OPEN, append_text, NULL
};

/* The base name of the target of a link in the card's sysfs folder; empty if there is no such link. */
static void follow(const struct srd_card *card, const char *link, char name[SHORT_TEXT])
{
	char path[IBV_SYSFS_PATH_MAX + SHORT_TEXT], target[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", card->device->ibdev_path, link);
	snprintf(name, SHORT_TEXT, "%s", realpath(path, target) ? strrchr(target, '/') + 1 : "");
}

/* What efa calls the device's version is that of the kernel's uverbs ABI. Empty if sysfs does not show it. */
static void read_abi_version(const struct srd_card *card, char version[SHORT_TEXT])
{
	const char *device = card->device->dev_path, *name = strrchr(device, '/');
	char path[PATH_MAX];
	FILE *file;

	snprintf(path, sizeof(path), "%.*s/abi_version", name ? (int)(name - device) : 0, device);
	file = fopen(path, "re");
	if (!file)
		return;
	if (fgets(version, SHORT_TEXT, file))
		version[strcspn(version, "\n")] = '\0';
	fclose(file);
}

struct fi_bus_attr srd_bus_of(const struct srd_card *card)
{
	char name[SHORT_TEXT], *at = name;
	unsigned long parts[4];

	follow(card, "device", name);
	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		parts[i] = strtoul(at, &at, 16);
		if (*at++ != "::."[i])
			return (struct fi_bus_attr){ .bus_type = FI_BUS_UNKNOWN };
	}
	return (struct fi_bus_attr){ FI_BUS_PCI, { { parts[0], parts[1], parts[2], parts[3] } } };
}

/* The width and the speed each have one bit set. Only active_speed_ex has room for XDR. */
static size_t bits_per_second(const struct ibv_port_attr *port)
{
	static const size_t lanes[] = { 1, 4, 8, 12, 2 };
	static const size_t lane_mbps[] = { 2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000, 200000 };
	const size_t width = ffs(port->active_width) - 1;
	const size_t speed = ffs((int)port->active_speed_ex ?: port->active_speed) - 1;

	return width < ARRAY_SIZE(lanes) && speed < ARRAY_SIZE(lane_mbps) ? lanes[width] * lane_mbps[speed] * 1000000 :
									    0;
}

struct fid_nic *srd_nic_info_of(const struct srd_card *card)
{
	struct nic_info info = {
		.nic.fid = { FI_CLASS_NIC, NULL, &nic_ops },
		.bus = srd_bus_of(card),
		.link = { .mtu = card->mtu,
			  .speed = bits_per_second(&card->port),
			  .state = card->port.state == IBV_PORT_ACTIVE ? FI_LINK_UP : FI_LINK_DOWN },
	};

	snprintf(info.address, SHORT_TEXT, "%s", card->is_fallback ? "" : "EFA-");
	snprintf(info.network_type, SHORT_TEXT, "%s",
		 card->port.link_layer == IBV_LINK_LAYER_INFINIBAND ? "InfiniBand" : "Ethernet");
	snprintf(info.name, sizeof(info.name), "%s", card->device->name);
	snprintf(info.device_id, SHORT_TEXT, "0x%x", card->dev_attr.vendor_part_id);
	read_abi_version(card, info.device_version);
	snprintf(info.vendor_id, SHORT_TEXT, "0x%x", card->dev_attr.vendor_id);
	snprintf(info.firmware, SHORT_TEXT, "%s", card->dev_attr.fw_ver);
	follow(card, "device/driver", info.driver);
	inet_ntop(AF_INET6, &card->gid, info.address + strlen(info.address), INET6_ADDRSTRLEN);
	return copy_of(&info);
}
