/* Sums 1 MiB over all ranks. Each rank prints its number, its host, and how many ranks MPI takes to be on that host. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

#define LENGTH (1 << 17)

int main(int argc, char **argv)
{
	static long mine[LENGTH], sum[LENGTH];
	int rank, ranks, on_host, wrong = 0;
	MPI_Comm shared;
	char host[64];

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &shared);
	MPI_Comm_size(shared, &on_host);
	for (long i = 0; i < LENGTH; i++)
		mine[i] = i + rank;
	MPI_Allreduce(mine, sum, LENGTH, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (long i = 0; i < LENGTH; i++)
		wrong += sum[i] != ranks * i + ranks * (ranks - 1) / 2;
	gethostname(host, sizeof(host));
	printf("%d %s %d\n", rank, host, on_host);
	MPI_Finalize();
	return wrong != 0;
}
