/* Point-to-point, collective and one-sided MPI, with every word checked.
 *
 * The sizes lie on both sides of the libraries' thresholds for inline, eager and rendezvous. */

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_WORDS = 1 << 17, MOST_RANKS = 16, BLOCK_WORDS = MOST_WORDS / MOST_RANKS, ADDS = 8 };

static int rank, ranks, next, previous;
static uint64_t out[MOST_WORDS], in[MOST_WORDS];

static uint64_t word(int owner, int step, int index)
{
    return 0x9e3779b97f4a7c15u * (uint64_t)(index + 1) ^ (uint64_t)owner << 48 ^ (uint64_t)step;
}

static void fill(uint64_t *words, int count, int owner, int step)
{
    for (int index = 0; index < count; index++)
        words[index] = word(owner, step, index);
}

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "rank %d: %s gave wrong data\n", rank, what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void expect(const uint64_t *words, int count, int owner, int step, const char *what)
{
    for (int index = 0; index < count; index++)
        require(words[index] == word(owner, step, index), what);
}

static void ring(void)
{
    for (int count = 1; count <= MOST_WORDS; count *= 4) {
        fill(out, count, rank, count);
        MPI_Sendrecv(out, count, MPI_UINT64_T, next, 0, in, count, MPI_UINT64_T, previous, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        expect(in, count, previous, count, "MPI_Sendrecv");
    }
}

static void collectives(void)
{
    for (int to = 0; to < ranks; to++)
        fill(out + to * BLOCK_WORDS, BLOCK_WORDS, rank, to);
    MPI_Alltoall(out, BLOCK_WORDS, MPI_UINT64_T, in, BLOCK_WORDS, MPI_UINT64_T, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; from++)
        expect(in + from * BLOCK_WORDS, BLOCK_WORDS, from, rank, "MPI_Alltoall");

    fill(out, MOST_WORDS, rank, 0);
    MPI_Allreduce(out, in, MOST_WORDS, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    for (int index = 0; index < MOST_WORDS; index++) {
        uint64_t sum = 0;
        for (int from = 0; from < ranks; from++)
            sum += word(from, 0, index);
        require(in[index] == sum, "MPI_Allreduce");
    }
}

static void one_sided(void)
{
    static uint64_t exposed[MOST_WORDS + 1];
    const uint64_t one = 1;
    MPI_Win window;
    MPI_Win_create(exposed, sizeof exposed, sizeof *exposed, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

    fill(out, MOST_WORDS, rank, 1);
    MPI_Win_fence(0, window);
    MPI_Put(out, MOST_WORDS, MPI_UINT64_T, next, 0, MOST_WORDS, MPI_UINT64_T, window);
    MPI_Win_fence(0, window);
    expect(exposed, MOST_WORDS, previous, 1, "MPI_Put");

    MPI_Get(in, MOST_WORDS, MPI_UINT64_T, next, 0, MOST_WORDS, MPI_UINT64_T, window);
    for (int add = 0; add < ADDS; add++)
        MPI_Accumulate(&one, 1, MPI_UINT64_T, 0, MOST_WORDS, 1, MPI_UINT64_T, MPI_SUM, window);
    MPI_Win_fence(0, window);
    expect(in, MOST_WORDS, rank, 1, "MPI_Get");
    require(exposed[MOST_WORDS] == (uint64_t)(rank ? 0 : ADDS * ranks), "MPI_Accumulate");
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks > MOST_RANKS) {
        fprintf(stderr, "this takes at most %d ranks\n", MOST_RANKS);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;

    ring();
    collectives();
    one_sided();

    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
        printf("%d ranks checked their data\n", ranks);
    return MPI_Finalize();
}
