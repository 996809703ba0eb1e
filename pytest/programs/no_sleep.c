/* Preloaded by `srdlab bench`. A client of fabtests sleeps for a second before it starts, which is longer than most
 * trials. */
#include <unistd.h>

__attribute__((visibility("default"))) unsigned int sleep(unsigned int seconds)
{
	return 0;
}
