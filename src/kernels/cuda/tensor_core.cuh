// One warp's product of 16-bit tiles. A lane holds columns `2 * quad()` and the next, of row `octet()` and 8 below it.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

__device__ unsigned octet() { return threadIdx.x % 32 / 4; }
__device__ unsigned quad() { return threadIdx.x % 4; }

// Adds a 16 by 16 tile times a 16 by 8 one to `sums`.
template <typename T> __device__ void multiply_add(float (&sums)[4], uint4 a, unsigned b_first, unsigned b_second) {
#define MMA(type)                                                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "          \
        "{%0,%1,%2,%3};"                                                                                               \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                   \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_first), "r"(b_second))
    if constexpr (std::is_same_v<T, __half>) MMA("f16");
    else MMA("bf16");
}
