// What the threads of one block do together. A block is of whole warps.
#pragma once

typedef unsigned long long u64;

#define FOR_EACH(at, count) _Pragma("unroll 4") for (unsigned at = threadIdx.x; at < (count); at += blockDim.x)
// The same, where the grid's second dimension shares a row among blocks.
#define FOR_OWN(at, count)                                                                                             \
    _Pragma("unroll 4") for (unsigned at = blockIdx.y * blockDim.x + threadIdx.x; at < (count); at += gridDim.y * blockDim.x)
#define UNROLLED(at, count) _Pragma("unroll") for (unsigned at = 0; at < (count); at++)

// From Hopper on, our kernels start before those ahead of them end. Each calls this before it touches their memory.
__device__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
#endif
}

__device__ bool is_visible(unsigned token, unsigned position, unsigned back, unsigned ahead) {
    return token < position ? position - token <= back : token - position <= ahead;
}

// Combines every thread's value, in an order that does not vary, and gives every thread the result.
template <typename T, typename Combine> __device__ T across_block(T value, Combine combine) {
    __shared__ T of_warp[32];
    for (int distance = 16; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
    }
    __syncthreads(); // The last call's readers may not be done.
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = combine(value, of_warp[warp]);
    return value;
}

template <typename T> __device__ T block_sum(T value) {
    return across_block(value, [](T a, T b) { return a + b; });
}

template <typename T> __device__ T block_max(T value) {
    return across_block(value, [](T a, T b) { return a > b ? a : b; });
}
