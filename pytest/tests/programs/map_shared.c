/* map_shared HOW NAME: maps a page of that object. HOW is shm, sysv, or for a file write, read, private or fresh. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#define PAGE 4096

int main(int argc, char **argv)
{
	const char *how = argc == 3 ? argv[1] : "", *name = argv[argc - 1];
	const int protection = strcmp(how, "read") ? PROT_READ | PROT_WRITE : PROT_READ;
	int fd;

	if (!strcmp(how, "sysv"))
		return shmat((int)strtol(name, NULL, 10), NULL, 0) == MAP_FAILED;
	if (!strcmp(how, "fresh"))
		unlink(name);
	fd = strcmp(how, "shm") ? open(name, O_RDWR | O_CREAT, 0600) : shm_open(name, O_RDWR | O_CREAT, 0600);
	return ftruncate(fd, PAGE) ||
	       mmap(NULL, PAGE, protection, strcmp(how, "private") ? MAP_SHARED : MAP_PRIVATE, fd, 0) == MAP_FAILED;
}
