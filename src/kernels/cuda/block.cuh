// What the threads of one block do together. Every kernel gives each row a block of whole warps.
#pragma once

typedef unsigned long long u64;

#define FOR_EACH(at, count) for (unsigned at = threadIdx.x; at < (count); at += blockDim.x)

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
