#include "preload/open_mpi.h"

#include <errno.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "preload/run.h"
#include "util/environment.h"
#include "util/hook.h"

#define FIRST_NODE_ADDRESS 0x7f010001 /* 127.1.0.1 */
/* In capitals, which tell the policy of targets/model/launchers.py from a user's. */
#define BY_NODE "NODE"
#define BY_SLOT "SLOT"

static bool is_among(const char *word, size_t length, const char *const *words)
{
	while (*words && (strlen(*words) != length || strncmp(word, *words, length) != 0))
		words++;
	return *words;
}

/* The name of the program's file, or "" outside a run. argv[0] would not do: mpiexec may be any MPI's. */
static char *find_program(char path[PATH_MAX])
{
	const ssize_t length = sim_run_get() ? readlink("/proc/self/exe", path, PATH_MAX - 1) : 0;

	path[MAX(length, 0)] = '\0';
	return length > 0 ? strrchr(path, '/') + 1 : path;
}

static bool is_open_mpi(void)
{
	static const char *const programs[] = { "prte", "prted", "prterun", "orted", "orterun", NULL };
	char path[PATH_MAX];
	const char *name = find_program(path);

	return is_among(name, strlen(name), programs);
}

/*
 * Loopback is the network between the nodes. The daemons refuse an interface with that flag, and crash if a host has
 * no address but 127.0.0.1, so they are shown an ordinary interface with an address of the node's own.
 */
void sim_open_mpi_amend_ioctl(unsigned long request, void *argument)
{
	struct ifreq *interface = argument;
	struct in_addr *address;

	if ((request != SIOCGIFFLAGS && request != SIOCGIFADDR) || !is_open_mpi())
		return;
	address = &((struct sockaddr_in *)&interface->ifr_addr)->sin_addr;
	if (request == SIOCGIFFLAGS)
		interface->ifr_flags &= ~IFF_LOOPBACK;
	else if (address->s_addr == htonl(INADDR_LOOPBACK))
		address->s_addr = htonl(FIRST_NODE_ADDRESS + sim_run_get()->node);
}

/* The launcher and its child both set the child's group. If the child has run ssh first, the launcher prints a warning.
 */
EXPORT int setpgid(pid_t pid, pid_t group)
{
	const int result = NEXT(setpgid)(pid, group), error = errno;

	if (result && error == EACCES && is_open_mpi() && getpgid(pid) == group)
		return 0;
	errno = error;
	return result;
}

static bool names_hosts(char **argv)
{
	static const char *const options[] = { "H", "host", "hostfile", "machinefile", "default-hostfile", NULL };

	for (; *argv; argv++) {
		const char *option = *argv + strspn(*argv, "-");

		if (option != *argv && is_among(option, strcspn(option, "="), options))
			return true;
	}
	return false;
}

/* Ranks go round srdlab's list of hosts. A list of the user's own is filled slot by slot, as on any cluster. */
__attribute__((constructor)) static void respect_users_hosts(int argc, char **argv)
{
	static const char *const names[] = { "PRTE_MCA_rmaps_default_mapping_policy",
					     "OMPI_MCA_rmaps_base_mapping_policy" };

	if (!argc || !names_hosts(argv) || !is_open_mpi())
		return;
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		char *policy = (char *)sim_environment_get(names[i]);

		if (policy && !strncmp(policy, BY_NODE, strlen(BY_NODE)))
			memcpy(policy, BY_SLOT, sizeof(BY_SLOT) - 1);
	}
}

/* Open MPI 4 would look for its daemon on the other host's PATH, which need not have the launcher's folder. */
__attribute__((constructor)) static void name_daemon(void)
{
	char path[PATH_MAX], *name = find_program(path);

	if (strcmp(name, "orterun") != 0)
		return;
	memcpy(name, "orted", sizeof("orted"));
	if (!access(path, X_OK))
		setenv("OMPI_MCA_orte_launch_agent", path, false);
}
