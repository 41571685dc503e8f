// `x · weightᵀ` for up to 16 rows of `x`, where the time goes on reading the weights.
#if __CUDA_ARCH__ >= 800
#include "block.cuh"
#include "tensor_core.cuh"

// Each weight is read once, so it should not push `x` out of the nearest cache.
__device__ uint4 load_once(const void *address) {
    uint4 loaded;
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(loaded.x), "=r"(loaded.y), "=r"(loaded.z), "=r"(loaded.w)
                 : "l"(address));
    return loaded;
}

// A block makes `TILES` times 8 outputs, and its warps share the inputs. A lane has `DEPTH` loads a tile in flight.
// It takes 8 neighbouring inputs of both operands, which only reorders the sum. `base` may be `out`.
template <unsigned TILES, unsigned DEPTH, typename T, typename Out>
__device__ void product(Out *out, const T *x, const T *weight, const Out *bias, const Out *base, unsigned rows,
                        unsigned inputs, unsigned outputs) {
    constexpr unsigned COLUMNS = 8 * TILES, MOST_WARPS = 8;
    __shared__ float of_warp[MOST_WARPS][16][COLUMNS];
    const unsigned warp = threadIdx.x / 32, first = blockIdx.x * COLUMNS;
    float sums[TILES][4] = {};
    uint4 weights[TILES][DEPTH];
    auto input = [&](unsigned start, unsigned step) { return start + (warp * DEPTH + step) * 32 + quad() * 8; };
    auto fetch = [&](unsigned start) {
        UNROLLED(tile, TILES) UNROLLED(step, DEPTH) {
            unsigned output = first + 8 * tile + octet(), at = input(start, step);
            weights[tile][step] = output < outputs && at < inputs ? load_once(weight + (size_t)output * inputs + at) : uint4{};
        }
    };
    // The weights do not depend on earlier kernels, so memory is kept busy while those finish.
    fetch(0);
    await_inputs();
    for (unsigned start = 0; start < inputs; fetch(start += blockDim.x * DEPTH)) {
        UNROLLED(step, DEPTH) {
            auto of_row = [&](unsigned row) {
                unsigned at = input(start, step);
                return row < rows && at < inputs ? *(const uint4 *)(x + row * inputs + at) : uint4{};
            };
            uint4 upper = of_row(octet()), lower = of_row(octet() + 8);
            UNROLLED(tile, TILES) {
                uint4 held = weights[tile][step];
                multiply_add<T>(sums[tile], {upper.x, lower.x, upper.y, lower.y}, held.x, held.y);
                multiply_add<T>(sums[tile], {upper.z, lower.z, upper.w, lower.w}, held.z, held.w);
            }
        }
    }
    UNROLLED(tile, TILES) UNROLLED(at, 4) {
        of_warp[warp][octet() + at / 2 * 8][8 * tile + 2 * quad() + at % 2] = sums[tile][at];
    }
    __syncthreads();
    FOR_EACH(at, rows * COLUMNS) {
        unsigned row = at / COLUMNS, output = first + at % COLUMNS;
        if (output >= outputs) continue;
        float sum = (bias ? float(bias[output]) : 0.f) + (base ? float(base[row * outputs + output]) : 0.f);
        for (unsigned other = 0; other < blockDim.x / 32; other++) sum += of_warp[other][row][at % COLUMNS];
        out[row * outputs + output] = sum;
    }
}

#define PRODUCT(T, Out, suffix)                                                                                        \
    extern "C" __global__ void product_##suffix(Out *out, const T *x, const T *weight, const Out *bias,                \
                                                const Out *base, unsigned rows, unsigned inputs, unsigned outputs) {   \
        product<2, 4>(out, x, weight, bias, base, rows, inputs, outputs);                                              \
    }

PRODUCT(__half, __half, f16_f16)
PRODUCT(__half, float, f16_f32)
PRODUCT(__nv_bfloat16, __nv_bfloat16, bf16_bf16)
PRODUCT(__nv_bfloat16, float, bf16_f32)
#endif
