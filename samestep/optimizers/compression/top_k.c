// The exact top k of many tensors. `Key`, a signed integer as wide as an element, and `INFINITE`,
// the bits of infinity, are defined before this. Without its sign, a float sorts as its bits do.
//
// All threads find the peak of every block. A tensor's top k then lie in the k blocks with the
// highest peaks, so only those are read again.

#include <stdlib.h>
#include <string.h>

enum { BLOCK = 128, LINE = 16, CHUNK = 512, AHEAD = 4, BITS = 8 * sizeof(Key) - 1 };

// One row of the caller's table. `tied` says that an element left out is as large as one chosen.
typedef struct { int64_t address, size, k, tied; } Row;
typedef struct { Row *row; const Key *data; Key *peaks; int64_t *chosen, width, blocks; } Job;
typedef struct { Job *job; int64_t first; } Chunk;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline Key magnitude(Key bits) { return bits & ~((Key)1 << BITS); }
static inline Key finite_or_infinite(Key size) { return size < INFINITE ? size : INFINITE; }
static inline Key key(Key bits) { return finite_or_infinite(magnitude(bits)); }

static inline Key peak(const Key *data, int64_t size) {
    Key top = 0;
#pragma GCC unroll 4  // unrolled in full, a short loop would no longer be vectorized
    for (int64_t i = 0; i < size; i++) top = magnitude(data[i]) > top ? magnitude(data[i]) : top;
    return finite_or_infinite(top);
}

static void find_peaks(void *chunks, int64_t item) {
    Chunk chunk = ((Chunk *)chunks)[item];
    Job job = *chunk.job;
    int64_t size = job.row->size, end = least(chunk.first + CHUNK * BLOCK / job.width, job.blocks);
    for (int64_t block = chunk.first; block < end; block++) {
        const Key *data = job.data + block * job.width;
        int64_t count = least(job.width, size - block * job.width);
        job.peaks[block] = count == BLOCK ? peak(data, BLOCK) : peak(data, count);
    }
}

// The k-th highest key, a digit at a time. `ties` becomes the number of its equals in the top k.
static Key cutoff(const Key *data, int64_t size, int64_t k, int64_t *ties) {
    int64_t counts[1 << 11];
    Key found = 0;
    for (int known = BITS, shift; known > 0; known = shift) {
        shift = known - least(known, size < 1024 ? 7 : 11);
        int last = (1 << (known - shift)) - 1, digit = last;
        memset(counts, 0, (last + 1) * sizeof *counts);
        for (int64_t i = 0; i < size; i++)
            counts[key(data[i]) >> shift & last] += (key(data[i]) ^ found) >> known == 0;
        while (digit > 0 && counts[digit] < k) k -= counts[digit--];
        found |= (Key)digit << shift;
    }
    *ties = k;
    return found;
}

// Writes the indices of the top k in rising order, and says whether a tie was broken.
static int choose(const Key *data, int64_t size, int64_t k, int64_t *indices, Key *lowest) {
    int64_t ties, count = 0;
    Key floor = *lowest = cutoff(data, size, k, &ties);
    for (int64_t i = 0; i < size; i++) {
        Key here = key(data[i]);
        int taken = here == floor ? ties-- > 0 : here > floor;
        if (count < k) indices[count] = i, count += taken;
    }
    while (count < k) indices[count++] = 0;  // only if another thread wrote to the data meanwhile
    return ties < 0;
}

// The top k + 1 are looked for, since the last of them tells whether there is a tie.
static void narrow_and_choose(Job *job, int64_t *blocks, int64_t *indices, Key *keys) {
    int64_t size = job->row->size, k = job->row->k, width = job->width, count = 0, ties = 0;
    Key floor;
    choose(job->peaks, job->blocks, k + 1, blocks, &floor);
    for (int64_t b = 0; b <= k; b++) {
        int64_t start = blocks[b] * width, end = least(start + width, size);
        for (int64_t i = 0, next = blocks[least(b + AHEAD, k)] * width; i < width; i += LINE)
            __builtin_prefetch(job->data + least(next + i, size - 1));
        for (; start < end; start += LINE) {
            Key enough = floor + (ties > k);  // later ties cannot win
            if (end - start >= LINE && peak(job->data + start, LINE) < enough) continue;
            for (int64_t i = start; i < least(start + LINE, end); i++) {
                Key here = keys[count] = key(job->data[i]);
                indices[count] = i, count += here >= enough, ties += here == floor;
            }
        }
    }
    job->row->tied = choose(keys, count, k, job->chosen, &floor);
    for (int64_t i = 0; i < k; i++) job->chosen[i] = indices[job->chosen[i]];
}

static void finish(void *jobs, int64_t item) {
    Job *job = (Job *)jobs + item;
    int64_t k = job->row->k, room = (k + 1) * job->width;
    if (!job->blocks) {
        job->row->tied = choose(job->data, job->row->size, k, job->chosen, &(Key){0});
        return;
    }
    int64_t *blocks = malloc((k + 1 + room) * sizeof(int64_t) + room * sizeof(Key));
    if (blocks) narrow_and_choose(job, blocks, blocks + k + 1, (Key *)(blocks + k + 1 + room));
    free(blocks);
}

// Fills `chosen` with each row's k indices in turn. `tied` is left as it was if memory runs out.
void top_k(int threads, int64_t count, Row *rows, int64_t *chosen) {
    Job *jobs = malloc(count * sizeof(Job));
    if (!jobs) return;
    int64_t blocks = 0, items = 0;
    for (int64_t j = 0; j < count; chosen += rows[j++].k) {
        int64_t size = rows[j].size, width = BLOCK;
        while (width >= LINE && size < 3 * rows[j].k * width) width /= 2;
        jobs[j] = (Job){rows + j, (const Key *)rows[j].address, 0, chosen, width, 0};
        if (width < LINE) continue;  // most blocks would be read again
        blocks += jobs[j].blocks = (size + width - 1) / width;
        items += size / (CHUNK * BLOCK) + 1;
    }
    Chunk *chunks = malloc(items * sizeof(Chunk) + (blocks + 1) * sizeof(Key)), *next = chunks;
    if (chunks) {
        Key *peaks = (Key *)(chunks + items);
        for (Job *job = jobs; job < jobs + count; peaks += job++->blocks) {
            job->peaks = peaks;
            for (int64_t first = 0; first < job->blocks; first += CHUNK * BLOCK / job->width)
                *next++ = (Chunk){job, first};
        }
        parallel_for(threads, next - chunks, find_peaks, chunks);
        parallel_for(threads, count, finish, jobs);
    }
    free(chunks), free(jobs);
}
