// Runs the phases on a CPU. A reduction has the lanes of a GPU's block, and so the same order.

// For glibc, this only declares that exp, log and their like have vector versions.
#define __FAST_MATH__ 1
#include <math.h>
#undef __FAST_MATH__

#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define ONCE
#define FOR_EACH(start, end)                                                             \
    for (Index base = start, lanes; (lanes = SMALLER(end - base, LANES)) > 0; base += LANES) \
        INDEPENDENT for (Index lane = 0, i = base; lane < lanes; lane++, i++)
#define NEW_LANES(type, name, first) \
    type name[LANES];                \
    for (int lane = 0; lane < LANES; lane++) name[lane] = first
#define FOLD(name, COMBINE)                       \
    for (int half = LANES / 2; half; half /= 2)   \
        INDEPENDENT for (int lane = 0; lane < half; lane++) \
            name[lane] = COMBINE(name[lane], name[lane + half])

// Chunks `first` to `first + chunks`, dealt in so many `shares`.
typedef struct { const Job *job; int phase; Index first, chunks, shares; } Pass;

static __attribute__((noinline)) void run_one(int phase, const Job *job, const Row *row, Index chunk) {
    run_phase(phase, job, row, chunk);
}

static void run_share(void *context, int64_t share) {
    const Pass *pass = context;
    Index chunk = pass->first + pass->chunks * share / pass->shares;
    Index end = pass->first + pass->chunks * (share + 1) / pass->shares;
    for (const Row *row = row_with(pass->job, chunk); chunk < end; chunk++) {
        while (chunk >= row->first_chunk + CHUNKS(row)) row++;
        run_one(pass->phase, pass->job, row, chunk);
    }
}

// Takes rows through the `phases`, a bit for each, in batches of about `batch` entries, which a
// later pass then finds in cache. Even phases go by chunk, and odd ones by row.
void run(const Job *job, uint64_t phases, Index batch, int threads) {
    for (const Row *first = job->row, *end = first + job->rows, *last; first < end; first = last) {
        Index entries = 0, chunks = 0;
        for (last = first; last < end && (last == first || entries + last->length <= batch); last++)
            entries += last->length, chunks += CHUNKS(last);
        Index shares = SMALLER((entries + CHUNK - 1) / CHUNK, 64 * threads);
        for (uint64_t left = phases; left; left &= left - 1) {
            Pass pass = {job, __builtin_ctzll(left), first->first_chunk, chunks, shares};
            if (pass.phase % 2 == 0) parallel_for(threads, shares, run_share, &pass);
            else for (const Row *row = first; row < last; row++) run_one(pass.phase, job, row, 0);
        }
    }
}
