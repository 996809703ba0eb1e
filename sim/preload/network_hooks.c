/* Gives each node a host name of its own, which resolves to loopback. */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "preload/run.h"
#include "util/hook.h"

#define HOST_PREFIX "srdlab-node"

EXPORT int uname(struct utsname *names)
{
	const int result = NEXT(uname)(names);

	if (!result && sim_run_get())
		snprintf(names->nodename, sizeof(names->nodename), HOST_PREFIX "%u", sim_run_get()->node);
	return result;
}

EXPORT int gethostname(char *name, size_t size)
{
	struct utsname names;

	if (uname(&names))
		return -1;
	if ((size_t)snprintf(name, size, "%s", names.nodename) < size)
		return 0;
	errno = ENAMETOOLONG;
	return -1;
}

EXPORT int __gethostname_chk(char *name, size_t size, size_t room);

int __gethostname_chk(char *name, size_t size, size_t room)
{
	return gethostname(name, MIN(size, room));
}

static const char *resolve(const char *host)
{
	return host && sim_run_get() && !strncmp(host, HOST_PREFIX, strlen(HOST_PREFIX)) ? "127.0.0.1" : host;
}

EXPORT int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints, struct addrinfo **result)
{
	return NEXT(getaddrinfo)(resolve(host), service, hints, result);
}

EXPORT struct hostent *gethostbyname(const char *host)
{
	return NEXT(gethostbyname)(resolve(host));
}

EXPORT int gethostbyname_r(const char *host, struct hostent *entry, char *buffer, size_t size, struct hostent **result,
			   int *error)
{
	return NEXT(gethostbyname_r)(resolve(host), entry, buffer, size, result, error);
}
