// The twins of vector.rs, for each type that activations are held in. Arithmetic is in f32.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>

#include "block.cuh"

template <typename T> __device__ T *own_row(T *rows, unsigned width) { return rows + (size_t)blockIdx.x * width; }

struct Moments {
    float mean, scale;
};

template <typename T> __device__ Moments moments(const T *x, unsigned width, float epsilon, bool centered) {
    float sum = 0, squares = 0;
    if (centered) {
        FOR_EACH(at, width) sum += float(x[at]);
        sum = block_sum(sum);
    }
    float mean = sum / width;
    FOR_EACH(at, width) squares += (float(x[at]) - mean) * (float(x[at]) - mean);
    return {mean, rsqrtf(block_sum(squares) / width + epsilon)};
}

template <typename T>
__device__ void normalize(T *__restrict__ out, const T *x, const float *weight, const float *bias, unsigned width,
                          float epsilon, unsigned centered) {
    out = own_row(out, width), x = own_row(x, width);
    auto [mean, scale] = moments(x, width, epsilon, centered);
    FOR_EACH(at, width) out[at] = (float(x[at]) - mean) * scale * weight[at] + (bias ? bias[at] : 0.f);
}

template <typename T>
__device__ void normalize_backward(T *out, const T *x, const T *gradient, const float *weight, unsigned width,
                                   float epsilon, unsigned centered) {
    out = own_row(out, width), x = own_row(x, width), gradient = own_row(gradient, width);
    auto [mean, scale] = moments(x, width, epsilon, centered);
    float shift = 0, along = 0;
    FOR_EACH(at, width) {
        float slope = float(gradient[at]) * weight[at];
        shift += slope, along += slope * (float(x[at]) - mean) * scale;
    }
    shift = centered ? block_sum(shift) / width : 0.f, along = block_sum(along) / width;
    FOR_EACH(at, width) {
        out[at] = (float(gradient[at]) * weight[at] - shift - (float(x[at]) - mean) * scale * along) * scale;
    }
}

// In the order of `Activation`.
enum Activation { SWIGLU, GEGLU, GELU };

// An activation is `x * share(x)`. Returns its value and its slope.
__device__ float2 curve(float x, unsigned activation) {
    float share = activation == SWIGLU ? 1 / (1 + expf(-x)) : 0.5f * erfcf(-x * CUDART_SQRT_HALF_F);
    float rise = activation == SWIGLU ? share * (1 - share) : 0.39894228f * expf(-0.5f * x * x);
    return {x * share, share + x * rise};
}

template <typename T> __device__ void activate(T *__restrict__ out, const T *x, unsigned width, unsigned activation) {
    bool gated = activation != GELU;
    out = own_row(out, width), x = own_row(x, gated ? 2 * width : width);
    FOR_OWN(at, width) out[at] = curve(x[at], activation).x * (gated ? float(x[width + at]) : 1.f);
}

template <typename T>
__device__ void activate_backward(T *out, const T *x, const T *gradient, unsigned width, unsigned activation) {
    bool gated = activation != GELU;
    unsigned inputs = gated ? 2 * width : width;
    out = own_row(out, inputs), x = own_row(x, inputs), gradient = own_row(gradient, width);
    FOR_OWN(at, width) {
        auto [value, slope] = curve(x[at], activation);
        out[at] = float(gradient[at]) * slope * (gated ? float(x[width + at]) : 1.f);
        if (gated) out[width + at] = float(gradient[at]) * value;
    }
}

template <typename T>
__device__ void rotate(T *__restrict__ out, const T *x, const float *turns, unsigned width, unsigned heads,
                       unsigned head_size) {
    out = own_row(out, width), x = own_row(x, width), turns = own_row(turns, head_size);
    unsigned half = head_size / 2;
    FOR_OWN(at, width) {
        float value = x[at];
        if (at < heads * head_size) {
            float other = at % head_size < half ? -float(x[at + half]) : float(x[at - half]);
            value = value * turns[at % half] + other * turns[half + at % half];
        }
        out[at] = value;
    }
}

// Rows run through each query's `group` of heads, then through the queries, which are the last of `tokens`.
template <typename T>
__device__ void masked_softmax(T *out, const T *x, unsigned tokens, unsigned queries, unsigned group, unsigned back,
                               unsigned ahead, float scale) {
    out = own_row(out, tokens), x = own_row(x, tokens);
    unsigned position = tokens - queries + blockIdx.x / group % queries;
    auto score = [&](unsigned at) {
        return is_visible(at, position, back, ahead) ? float(x[at]) * scale : -CUDART_INF_F;
    };
    float top = -CUDART_INF_F, sum = 0;
    FOR_EACH(at, tokens) top = fmaxf(top, score(at));
    top = block_max(top);
    FOR_EACH(at, tokens) sum += expf(score(at) - top);
    sum = block_sum(sum);
    FOR_EACH(at, tokens) out[at] = expf(score(at) - top) / sum;
}

// Copies one token of a sequence from paged attention's layout to `[keys then values, head, token, channel]`.
template <typename T>
__device__ void gather(T *out, const T *keys, const T *values, const unsigned *blocks, unsigned block_tokens,
                       unsigned heads, unsigned head_size) {
    constexpr unsigned RUN = 16 / sizeof(T);
    unsigned token = blockIdx.x, slot = token % block_tokens;
    FOR_EACH(at, heads * head_size) {
        unsigned head = at / head_size, channel = at % head_size;
        size_t page = ((size_t)blocks[token / block_tokens] * heads + head) * head_size * block_tokens;
        T *key = out + ((size_t)head * gridDim.x + token) * head_size + channel;
        *key = keys[page + (channel / RUN * block_tokens + slot) * RUN + channel % RUN];
        key[(size_t)heads * gridDim.x * head_size] = values[page + channel * block_tokens + slot];
    }
}

#define KERNEL(name, suffix, parameters, arguments)                                                                    \
    extern "C" __global__ void __launch_bounds__(1024) name##_##suffix parameters {                              \
        await_inputs();                                                                                                \
        name arguments;                                                                                                \
    }

#define KERNELS(T, suffix)                                                                                             \
    KERNEL(normalize, suffix, (T * a, const T *b, const float *c, const float *d, unsigned e, float f, unsigned g),    \
           (a, b, c, d, e, f, g))                                                                                      \
    KERNEL(normalize_backward, suffix,                                                                                 \
           (T * a, const T *b, const T *c, const float *d, unsigned e, float f, unsigned g), (a, b, c, d, e, f, g))    \
    KERNEL(activate, suffix, (T * a, const T *b, unsigned c, unsigned d), (a, b, c, d))                                \
    KERNEL(activate_backward, suffix, (T * a, const T *b, const T *c, unsigned d, unsigned e), (a, b, c, d, e))        \
    KERNEL(rotate, suffix, (T * a, const T *b, const float *c, unsigned d, unsigned e, unsigned f),                    \
           (a, b, c, d, e, f))                                                                                         \
    KERNEL(masked_softmax, suffix,                                                                                     \
           (T * a, const T *b, unsigned c, unsigned d, unsigned e, unsigned f, unsigned g, float h),                   \
           (a, b, c, d, e, f, g, h))                                                                                   \
    KERNEL(gather, suffix, (T * a, const T *b, const T *c, const unsigned *d, unsigned e, unsigned f, unsigned g),     \
           (a, b, c, d, e, f, g))

KERNELS(float, f32)
KERNELS(__half, f16)
KERNELS(__nv_bfloat16, bf16)

// One block a run of `blockDim.x` parameters. The constants are the fields of `AdamStep`.
extern "C" __global__ void adamw_f32(float *parameters, float *means, float *squares, const float *gradient,
                                     unsigned count, float clip, float mean_decay, float square_decay, float rate,
                                     float square_gain, float epsilon, float kept) {
    unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
    await_inputs();
    if (at >= count) return;
    float slope = gradient[at] * clip;
    means[at] = mean_decay * means[at] + (1 - mean_decay) * slope;
    squares[at] = square_decay * squares[at] + (1 - square_decay) * slope * slope;
    parameters[at] = kept * parameters[at] - rate * means[at] / (sqrtf(squares[at] * square_gain) + epsilon);
}
