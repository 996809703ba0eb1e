/* Preloaded, this ends any process that tries to reach a fabric through the model's control API. */
#include <stdio.h>
#include <unistd.h>

int srdlab_open(void);
int srdlab_create(void);

int srdlab_open(void)
{
	fputs("the control API is out of reach\n", stderr);
	_exit(99);
}

int srdlab_create(void)
{
	return srdlab_open();
}
