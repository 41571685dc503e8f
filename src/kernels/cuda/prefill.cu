// Attention for chunks of queries, on the tensor cores, straight from the pages. No score reaches memory.
#if __CUDA_ARCH__ >= 800
#include <math_constants.h>

#include "block.cuh"
#include "tensor_core.cuh"

// Up to 64 neighbouring queries of one sequence, 16 to a warp. Its twin is in prefill.rs.
struct Tile {
    unsigned row, out_row, queries, position, tokens, table;
};

constexpr unsigned PAGE = 16, STAGE = 2 * PAGE;

// Starts to copy 16 bytes, of which those past `bytes` become zero.
__device__ void start_copy(uint4 *shared, const uint4 *global, unsigned bytes) {
    unsigned address = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global), "r"(bytes) : "memory");
}

// Four 8 by 8 operands, from the rows that each eighth lane onwards points to.
__device__ uint4 load_operands(const uint4 *row) {
    uint4 loaded;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(loaded.x), "=r"(loaded.y), "=r"(loaded.z), "=r"(loaded.w)
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
    return loaded;
}

template <typename T> __device__ unsigned pair(float first, float second) {
    alignas(4) T both[2] = {T(first), T(second)};
    return *(unsigned *)both;
}

template <typename Combine> __device__ float across_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, 1));
    return combine(value, __shfl_xor_sync(0xffffffff, value, 2));
}

// A head's page is `[channel / 8][token][8]` of keys and `[channel][token]` of values: `2 * SIZE` runs of 16 bytes.
template <unsigned SIZE, typename T>
__device__ void prefill(T *out, const T *rows, const uint4 *key_pages, const uint4 *value_pages, const Tile *tiles,
                        const unsigned *tables, unsigned width, unsigned heads, unsigned key_heads, unsigned back,
                        unsigned ahead) {
    constexpr unsigned RUNS = 2 * SIZE;
    __shared__ uint4 keys[2][2 * RUNS], values[2][2 * RUNS];
    await_inputs();
    const Tile tile = tiles[blockIdx.x / heads];
    const unsigned head = blockIdx.x % heads, key_head = head / (heads / key_heads), lane = threadIdx.x % 32;
    const unsigned query = threadIdx.x / 32 * 16 + octet(), last = tile.position + tile.queries;
    const unsigned begin = (tile.position - min(tile.position, back)) / STAGE * STAGE;
    const unsigned end = last + min(tile.tokens - last, ahead);

    // Slots past the end hold what another sequence left there, so they are never read.
    auto fetch = [&](unsigned start) {
        UNROLLED(turn, 2 * RUNS / 128) {
            unsigned at = turn * 128 + threadIdx.x, run = at % RUNS, first = start + at / RUNS * PAGE;
            int held = end - first;
            size_t source = ((size_t)(held > 0 ? tables[tile.table + first / PAGE] : 0) * key_heads + key_head) * RUNS + run;
            start_copy(&keys[start / STAGE % 2][at], key_pages + source, (int)(run % PAGE) < held ? 16 : 0);
            // Held as `[token / 8][channel][8]`, so that an operand's rows fall in different banks.
            start_copy(&values[start / STAGE % 2][at - run + run % 2 * SIZE + run / 2], value_pages + source,
                       2 * min(max(held - (int)(run % 2 * 8), 0), 8));
        }
    };
    fetch(begin);

    uint4 queries[SIZE / 16];
    UNROLLED(step, SIZE / 16) {
        auto of = [&](unsigned own, unsigned channel) {
            const T *row = rows + (size_t)(tile.row + own) * width + head * SIZE;
            return own < tile.queries ? *(const unsigned *)(row + 16 * step + channel + 2 * quad()) : 0;
        };
        queries[step] = {of(query, 0), of(query + 8, 0), of(query, 8), of(query + 8, 8)};
    }

    // `top` starts finite, since a window may hide a whole stage from a query.
    float attended[SIZE / 8][4] = {}, top[2] = {-1e30f, -1e30f}, total[2] = {};
    const float scale = CUDART_L2E_F * rsqrtf(SIZE);
    for (unsigned start = begin; start < end; start += STAGE) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (start + STAGE < end) fetch(start + STAGE);

        float scores[4][4] = {};
        UNROLLED(step, SIZE / 32) UNROLLED(part, 4) {
            uint4 key = load_operands(&keys[start / STAGE % 2][part / 2 * RUNS + (4 * step + lane / 8) * PAGE + part % 2 * 8 + lane % 8]);
            multiply_add<T>(scores[part], queries[2 * step], key.x, key.y);
            multiply_add<T>(scores[part], queries[2 * step + 1], key.z, key.w);
        }
        if (start + STAGE > tile.position || last - start > back) {
            UNROLLED(part, 4) UNROLLED(at, 4) {
                unsigned token = start + 8 * part + 2 * quad() + at % 2, position = tile.position + query + at / 2 * 8;
                if (token >= end || !is_visible(token, position, back, ahead)) scores[part][at] = -CUDART_INF_F;
            }
        }
        float kept[2];
        UNROLLED(half, 2) {
            float highest = -CUDART_INF_F;
            UNROLLED(part, 4) highest = fmaxf(highest, fmaxf(scores[part][2 * half], scores[part][2 * half + 1]));
            highest = fmaxf(top[half], scale * across_row(highest, [](float a, float b) { return fmaxf(a, b); }));
            kept[half] = exp2f(top[half] - highest), top[half] = highest, total[half] *= kept[half];
        }
        UNROLLED(part, 4) UNROLLED(at, 4) total[at / 2] += scores[part][at] = exp2f(scores[part][at] * scale - top[at / 2]);
        auto weights_of = [](const float(&a)[4], const float(&b)[4]) {
            return uint4{pair<T>(a[0], a[1]), pair<T>(a[2], a[3]), pair<T>(b[0], b[1]), pair<T>(b[2], b[3])};
        };
        uint4 early = weights_of(scores[0], scores[1]), late = weights_of(scores[2], scores[3]);
        UNROLLED(part, SIZE / 8) {
            uint4 value = load_operands(&values[start / STAGE % 2][lane / 8 * SIZE + 8 * part + lane % 8]);
            UNROLLED(at, 4) attended[part][at] *= kept[at / 2];
            multiply_add<T>(attended[part], early, value.x, value.y);
            multiply_add<T>(attended[part], late, value.z, value.w);
        }
    }
    UNROLLED(half, 2) {
        float share = 1 / across_row(total[half], [](float a, float b) { return a + b; });
        if (query + 8 * half >= tile.queries) continue;
        T *row = out + ((size_t)(tile.out_row + query + 8 * half) * heads + head) * SIZE + 2 * quad();
        UNROLLED(part, SIZE / 8) {
            *(unsigned *)(row + 8 * part) = pair<T>(attended[part][2 * half] * share, attended[part][2 * half + 1] * share);
        }
    }
}

#define PREFILL(SIZE, T, suffix)                                                                                       \
    extern "C" __global__ void __launch_bounds__(128, 3) prefill_##SIZE##_##suffix(                                    \
        T *out, const T *rows, const uint4 *keys, const uint4 *values, const Tile *tiles, const unsigned *tables,      \
        unsigned width, unsigned heads, unsigned key_heads, unsigned back, unsigned ahead) {                           \
        prefill<SIZE>(out, rows, keys, values, tiles, tables, width, heads, key_heads, back, ahead);                   \
    }

PREFILL(64, __half, f16)
PREFILL(128, __half, f16)
PREFILL(64, __nv_bfloat16, bf16)
PREFILL(128, __nv_bfloat16, bf16)
#endif
