/* Two ranks exchange large buffers that malloc() has just handed out: first from mappings, then from the heap. */
#include <malloc.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#define ROUNDS 20
#define SIZE (2 << 20)

int main(int argc, char **argv)
{
	int rank, wrong = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int round = 0; round < ROUNDS; round++) {
		char *out, *in;

		mallopt(M_MMAP_THRESHOLD, round < ROUNDS / 2 ? SIZE / 2 : 4 * SIZE);
		out = malloc(SIZE);
		in = malloc(SIZE);
		if (!out || !in)
			abort();
		memset(out, round + rank, SIZE);
		MPI_Sendrecv(out, SIZE, MPI_CHAR, !rank, 0, in, SIZE, MPI_CHAR, !rank, 0, MPI_COMM_WORLD,
			     MPI_STATUS_IGNORE);
		wrong += in[0] != round + !rank || in[SIZE - 1] != in[0];
		free(in);
		free(out);
	}
	MPI_Finalize();
	return wrong;
}
