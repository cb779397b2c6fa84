// Runs CUDA source on a CPU, with a real thread for each of a block's and a real barrier.

#include <math.h>
#include <pthread.h>

#define __global__
#define __shared__
#define __launch_bounds__(threads)
#define __syncthreads() pthread_barrier_wait(&barrier)

static pthread_barrier_t barrier;
static __thread struct { int x; } threadIdx, blockIdx;

// THE KERNEL

static struct { const TensorTable *table; int phase, blocks; } launched;

static void *one_thread(void *number) {
    threadIdx.x = (intptr_t)number;
    for (blockIdx.x = launched.blocks - 1; blockIdx.x >= 0; blockIdx.x--) {  // any order must do
        run(*launched.table, launched.phase);
        __syncthreads();
    }
    return 0;
}

void launch(const TensorTable *table, int phase, int blocks) {
    pthread_t threads[LANES];
    launched.table = table, launched.phase = phase, launched.blocks = blocks;
    pthread_barrier_init(&barrier, 0, LANES);
    for (intptr_t n = 0; n < LANES; n++) pthread_create(threads + n, 0, one_thread, (void *)n);
    for (int n = 0; n < LANES; n++) pthread_join(threads[n], 0);
    pthread_barrier_destroy(&barrier);
}
