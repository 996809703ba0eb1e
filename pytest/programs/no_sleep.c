/* Preloaded by `srdlab bench`: a fabtests client first sleeps for a second, which is longer than most trials. */
#include <unistd.h>

__attribute__((visibility("default"))) unsigned int sleep(unsigned int seconds)
{
	return 0;
}
