/* deadline SECONDS: waits that long for input that never comes, in short polls. */
#include <poll.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	const time_t end = time(NULL) + strtol(argv[1], NULL, 10);
	int ends[2];

	if (pipe(ends))
		return 1;
	while (time(NULL) < end)
		poll(&(struct pollfd){ .fd = ends[0], .events = POLLIN }, 1, 20);
	return 0;
}
