/* Point-to-point, collective and one-sided MPI at sizes for every protocol. Each rank says how many values were wrong.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_COUNT 300000
#define MAX_RANKS 16

static const int counts[] = { 1, 4000, 50000, MAX_COUNT };
static int rank, size, left, right, wrong;
static int outgoing[MAX_COUNT], incoming[MAX_COUNT];

static void fill(int *values, int count, int owner)
{
	for (int i = 0; i < count; i++)
		values[i] = owner + i * size;
}

static void check(const int *values, int count, int owner)
{
	for (int i = 0; i < count; i++)
		wrong += values[i] != owner + i * size;
}

static void point_to_point(int count)
{
	MPI_Request request;
	MPI_Message message;
	MPI_Status status;
	int probed;

	fill(outgoing, count, rank);
	MPI_Sendrecv(outgoing, count, MPI_INT, right, 1, incoming, count, MPI_INT, left, 1, MPI_COMM_WORLD, &status);
	check(incoming, count, left);

	MPI_Issend(outgoing, count, MPI_INT, left, 2, MPI_COMM_WORLD, &request);
	MPI_Mprobe(MPI_ANY_SOURCE, 2, MPI_COMM_WORLD, &message, &status);
	MPI_Get_count(&status, MPI_INT, &probed);
	wrong += probed != count || status.MPI_SOURCE != right;
	MPI_Mrecv(incoming, count, MPI_INT, &message, &status);
	MPI_Wait(&request, &status);
	check(incoming, count, right);
}

static void collectives(int count)
{
	int mine[MAX_RANKS], theirs[MAX_RANKS];

	fill(incoming, count, rank);
	MPI_Bcast(incoming, count, MPI_INT, size - 1, MPI_COMM_WORLD);
	check(incoming, count, size - 1);
	MPI_Allreduce(outgoing, incoming, count, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
	check(incoming, count, 0);

	for (int i = 0; i < size; i++)
		mine[i] = i + rank * size;
	MPI_Alltoall(mine, 1, MPI_INT, theirs, 1, MPI_INT, MPI_COMM_WORLD);
	check(theirs, size, rank);
}

static void one_sided(int count, MPI_Win window, const int *exposed)
{
	const int one = 1;
	int ticket, sum;

	MPI_Win_fence(0, window);
	MPI_Put(outgoing, count, MPI_INT, right, 0, count, MPI_INT, window);
	MPI_Win_fence(0, window);
	check(exposed, count, left);
	MPI_Get(incoming, count, MPI_INT, right, 0, count, MPI_INT, window);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	check(incoming, count, rank);

	/* Rank 0's first value is the last rank's number, and each rank takes the next. */
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
	MPI_Fetch_and_op(&one, &ticket, MPI_INT, 0, 0, MPI_SUM, window);
	MPI_Win_unlock(0, window);
	MPI_Allreduce(&ticket, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	wrong += sum != 3 * size * (size - 1) / 2;
}

int main(int argc, char **argv)
{
	static int own[MAX_COUNT];
	MPI_Win window, own_window;
	int *exposed;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	if (size > MAX_RANKS)
		MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
	left = (rank + size - 1) % size;
	right = (rank + 1) % size;
	MPI_Win_allocate(sizeof(incoming), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);
	/* An MPI cannot put this window into shared memory. */
	MPI_Win_create(own, sizeof(own), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &own_window);
	for (size_t i = 0; i < sizeof(counts) / sizeof(counts[0]); i++) {
		point_to_point(counts[i]);
		collectives(counts[i]);
		one_sided(counts[i], window, exposed);
		one_sided(counts[i], own_window, own);
	}
	MPI_Win_free(&own_window);
	MPI_Win_free(&window);
	printf("rank %d: %d wrong\n", rank, wrong);
	MPI_Finalize();
	return wrong != 0;
}
