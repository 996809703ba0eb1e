/* Sums a small and a large vector over all ranks, checks every element, and says where each rank ran. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int wrong_elements(int rank, int ranks, int length)
{
	long *mine = malloc(length * sizeof(long)), *sum = malloc(length * sizeof(long));
	int wrong = 0;

	for (int i = 0; i < length; i++)
		mine[i] = (rank + 1L) * (i + 1);
	MPI_Allreduce(mine, sum, length, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < length; i++)
		wrong += sum[i] != ranks * (ranks + 1L) / 2 * (i + 1);
	free(mine);
	free(sum);
	return wrong;
}

int main(int argc, char **argv)
{
	char host[64];
	int rank, ranks, wrong;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	wrong = wrong_elements(rank, ranks, 4) + wrong_elements(rank, ranks, 1 << 20);
	gethostname(host, sizeof(host));
	printf("rank %d of %d on %s: %d wrong\n", rank, ranks, host, wrong);
	MPI_Finalize();
	return wrong != 0;
}
