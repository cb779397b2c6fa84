// Runs one phase on a GPU: a block for each chunk or row, and a thread for each lane.

#ifndef INFINITY
#define INFINITY float_of(0x7f800000)
#define NAN float_of(0x7fc00000)
#endif

#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__  // or each thread might copy the table
#else
#define IN_PLACE
#endif

static __shared__ double folded[LANES];

// A thread's one lane is in a register.
#define ONCE if (threadIdx.x == 0)
#define FOR_EACH(start, end) for (Index lane = 0, i = start + threadIdx.x; i < end; i += LANES)
#define NEW_LANES(type, name, first) type name[1] = {first}
#define FOLD(type, name, COMBINE)                                                       \
    for (unsigned half = LANES / 2; half; half /= 2) {                                  \
        folded[threadIdx.x] = name[0];                                                  \
        __syncthreads();                                                                \
        if (threadIdx.x < half) name[0] = COMBINE(name[0], (type)folded[threadIdx.x + half]); \
        __syncthreads();                                                                \
    }

// The table is an argument, so nothing is uploaded and a CUDA graph can capture the launch.
extern "C" __global__ void __launch_bounds__(LANES) run(const IN_PLACE TensorTable table, int phase) {
    Index chunk = table.row[0].first_chunk + blockIdx.x;
    run_phase(phase, &table, phase % 2 ? table.row + blockIdx.x : row_with(&table, chunk), chunk);
}
