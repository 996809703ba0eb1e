/*
 * planted_any_source planted|fixed, on 3 ranks or more. Rank 1 reports to rank 0, and then lets rank 2 report. Rank 0
 * takes the reports from MPI_ANY_SOURCE, and expects them in that order, which MPI does not promise.
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
	int rank, report, status = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Barrier(MPI_COMM_WORLD);
	for (int source = 1; rank == 0 && source <= 2; source++) {
		MPI_Recv(&report, 1, MPI_INT, strcmp(argv[1], "fixed") ? MPI_ANY_SOURCE : source, 0, MPI_COMM_WORLD,
			 MPI_STATUS_IGNORE);
		status |= report != source;
	}
	if (rank == 2)
		MPI_Recv(&report, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	if (rank == 1 || rank == 2)
		MPI_Send(&rank, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
	if (rank == 1)
		MPI_Send(&rank, 1, MPI_INT, 2, 0, MPI_COMM_WORLD);
	MPI_Finalize();
	if (status)
		fputs("the reports are out of order\n", stderr);
	return status;
}
