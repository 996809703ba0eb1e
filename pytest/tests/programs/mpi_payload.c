/* Preloaded into IMB-MPI1's Sendrecv, Alltoall and Allreduce. Every rank makes the same calls, in the same order. */
#include <mpi.h>

#include "payload.h"

static uint64_t calls;

static int rank_in(MPI_Comm comm)
{
	int rank;

	PMPI_Comm_rank(comm, &rank);
	return rank;
}

static int size_of(MPI_Comm comm)
{
	int size;

	PMPI_Comm_size(comm, &size);
	return size;
}

int MPI_Sendrecv(const void *sendbuf, int sendcount, MPI_Datatype sendtype, int dest, int sendtag, void *recvbuf,
		 int recvcount, MPI_Datatype recvtype, int source, int recvtag, MPI_Comm comm, MPI_Status *status)
{
	int error;

	payload_fill(sendbuf, sendcount, ++calls, rank_in(comm));
	error = PMPI_Sendrecv(sendbuf, sendcount, sendtype, dest, sendtag, recvbuf, recvcount, recvtype, source,
			      recvtag, comm, status);
	payload_check(recvbuf, recvcount, calls, source);
	return error;
}

int MPI_Alltoall(const void *sendbuf, int sendcount, MPI_Datatype sendtype, void *recvbuf, int recvcount,
		 MPI_Datatype recvtype, MPI_Comm comm)
{
	const size_t rank = rank_in(comm), size = size_of(comm);
	int error;

	calls++;
	for (size_t peer = 0; peer < size; peer++)
		payload_fill((const char *)sendbuf + peer * sendcount, sendcount, calls, rank * size + peer);
	error = PMPI_Alltoall(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm);
	for (size_t peer = 0; peer < size; peer++)
		payload_check((char *)recvbuf + peer * recvcount, recvcount, calls, peer * size + rank);
	return error;
}

/* The benchmark sums floats. Its own bookkeeping has other types. */
int MPI_Allreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op, MPI_Comm comm)
{
	const int rank = rank_in(comm), size = size_of(comm);
	size_t wrong = 0;
	int error;

	if (datatype != MPI_FLOAT)
		return PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm);
	calls++;
	for (int i = 0; i < count; i++)
		((float *)sendbuf)[i] = payload_byte(calls, rank, i);
	error = PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm);
	for (int i = 0; i < count; i++) {
		int sum = 0;

		for (int peer = 0; peer < size; peer++)
			sum += payload_byte(calls, peer, i);
		wrong += ((float *)recvbuf)[i] != (float)sum;
	}
	payload_count(count * sizeof(float), wrong);
	return error;
}

int MPI_Finalize(void)
{
	payload_report();
	return PMPI_Finalize();
}
