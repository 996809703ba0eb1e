/* Each of argv[1] processes of one node sends a message to each. Once all have all, they are killed. */
#include <fi_ext_srd.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checked.h"

#define MAX_RANKS 256
#define MAX_STATS 256
#define PAUSE_US 20000

static struct {
	char names[MAX_RANKS][FI_NAME_MAX];
	atomic_int opened, finished, local;
} * shared;

static uint64_t statistic(struct fid_ep *endpoint, const char *name)
{
	struct fi_srd_stat stats[MAX_STATS];
	struct fi_srd_stats_ops *ops;

	CHECK(fi_open_ops(&endpoint->fid, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL));
	for (size_t count = ops->query(endpoint, stats, MAX_STATS); count--;)
		if (!strcmp(stats[count].name, name))
			return stats[count].value;
	return 0;
}

static void run_rank(int rank, int ranks)
{
	struct fixture self = fixture_open(FI_MSG | FI_TAGGED | FI_DIRECTED_RECV, (struct fi_av_attr){ 0 },
					   (struct fi_cq_attr){ .wait_obj = FI_WAIT_FD });
	int senders[MAX_RANKS], right = 0;

	memcpy(shared->names[rank], self.name, sizeof(self.name));
	for (shared->opened++; shared->opened < ranks;)
		usleep(PAUSE_US);
	for (int other = 0; other < ranks; other++) {
		CHECK(fi_av_insert(self.av, shared->names[other], 1, NULL, 0, NULL));
		CHECK(fi_recv(self.endpoint, &senders[other], sizeof(int), NULL, other, NULL));
		CHECK(fi_send(self.endpoint, &rank, sizeof(int), NULL, other, NULL));
	}
	for (int left = 2 * ranks; left; left--)
		CHECK(fi_cq_sread(self.cq, &(struct fi_cq_entry){ 0 }, 1, NULL, -1));
	for (int other = 0; other < ranks; other++)
		right += senders[other] == other;
	shared->local += right == ranks && statistic(self.endpoint, "local.received") >= (uint64_t)ranks;
	shared->finished++;
	pause();
}

int main(int argc, char **argv)
{
	const int ranks = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 0;
	pid_t pids[MAX_RANKS];

	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(shared == MAP_FAILED || ranks > MAX_RANKS ? -FI_EINVAL : 0);
	for (int rank = 0; rank < ranks; rank++) {
		CHECK(pids[rank] = fork());
		if (!pids[rank])
			run_rank(rank, ranks);
	}
	while (shared->finished < ranks)
		usleep(PAUSE_US);
	for (int rank = 0; rank < ranks; rank++) {
		kill(pids[rank], SIGKILL);
		waitpid(pids[rank], NULL, 0);
	}
	printf("%d ranks heard all others locally\n", shared->local);
	return 0;
}
