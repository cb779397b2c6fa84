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

#define ONCE if (threadIdx.x == 0)
#define FOR_EACH(start, end) for (Index lane = threadIdx.x, i = start + lane; i < end; i += LANES)
#define NEW_LANES(type, name, first) \
    __shared__ type name[LANES];     \
    name[threadIdx.x] = first
#define FOLD(name, COMBINE)                                                    \
    for (int lane = threadIdx.x, half = LANES / 2; half; half /= 2) {          \
        __syncthreads();                                                       \
        if (lane < half) name[lane] = COMBINE(name[lane], name[lane + half]);  \
    }

// The table is an argument, so nothing is uploaded and a CUDA graph can capture the launch.
extern "C" __global__ void __launch_bounds__(LANES) run(const IN_PLACE Job job, int phase) {
    Index chunk = job.row[0].first_chunk + blockIdx.x;
    run_phase(phase, &job, phase % 2 ? job.row + blockIdx.x : row_with(&job, chunk), chunk);
}
