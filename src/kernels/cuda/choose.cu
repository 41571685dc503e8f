// The cut, the contrast and the draw, for one request a block. A test holds it equal to the rule in src/decode.
#include <float.h>

#include "block.cuh"

// The twins of these two are in choose.rs.
struct Rule {
    const float *original, *weak;
    float *added;
    const unsigned *repeated;
    double uniform;
    unsigned repeated_count, top_k;
    float repetition_penalty, log_alpha, original_weight, weak_weight, temperature, top_p, min_p, padding;
};

struct Pick {
    unsigned token, favourite, best, plausible, is_finite;
};

// A candidate is one integer that orders by value, then by lower token.
__device__ u64 candidate(float value, unsigned token) {
    unsigned bits = __float_as_uint(value + 0.f); // Minus zero must tie with zero.
    return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~token;
}

__device__ unsigned token_of(u64 candidate) { return ~(unsigned)candidate; }

__device__ float value_of(u64 candidate) {
    unsigned bits = candidate >> 32;
    return __uint_as_float(bits >> 31 ? bits & ~(1u << 31) : ~bits);
}

// Weights are summed as integers, so that the order in which threads listed them cannot change a draw.
__device__ u64 mass_of(u64 candidate) { return (u64)(value_of(candidate) * 0x1p40f); }

struct Candidates {
    u64 *all;
    unsigned count, vocabulary;

    // The total `amount` of those whose bits in `order` are at least `floor`.
    template <typename Amount> __device__ u64 total(u64 order, u64 floor, Amount amount) const {
        u64 sum = 0;
        FOR_EACH(at, count) sum += (all[at] & order) >= floor ? amount(all[at]) : 0;
        return block_sum(sum);
    }

    // Where the running total of `amount` reaches `target`, from the highest down. A bisection needs no sort.
    template <typename Amount> __device__ u64 reaching(u64 order, u64 target, Amount amount) const {
        u64 floor = (unsigned)(~0ull << (32 - __clz(vocabulary))); // Every token has these bits.
        for (u64 bit = 1ull << 63; bit; bit >>= 1) {
            if ((order & ~floor & bit) && total(order, floor | bit, amount) >= target) floor |= bit;
        }
        return floor;
    }
};

__device__ unsigned draw(const Rule &rule, Candidates candidates, float best_score) {
    constexpr u64 BY_WEIGHT = ~0ull, BY_TOKEN = ~0u;
    FOR_EACH(at, candidates.count) {
        u64 scored = candidates.all[at];
        candidates.all[at] = candidate(expf((value_of(scored) - best_score) / rule.temperature), token_of(scored));
    }
    u64 least = 0;
    float min_p = 0;
    auto kept = [&](u64 one) { return one >= least && value_of(one) >= min_p ? mass_of(one) : 0; };
    auto share = [&](double share) { return max(1ull, (u64)ceil(share * candidates.total(BY_WEIGHT, 0, kept))); };
    if (rule.top_k && rule.top_k < candidates.count) {
        least = candidates.reaching(BY_WEIGHT, rule.top_k, [](u64) { return 1ull; });
    }
    if (rule.top_p < 1) least = candidates.reaching(BY_WEIGHT, share(rule.top_p), kept);
    min_p = rule.min_p;
    return token_of(candidates.reaching(rule.top_k || rule.top_p < 1 ? BY_WEIGHT : BY_TOKEN, share(rule.uniform), kept));
}

extern "C" __global__ void __launch_bounds__(1024)
    choose_u32(Pick *picks, const Rule *rules, u64 *scratch, unsigned vocabulary) {
    __shared__ unsigned plausible;
    await_inputs();
    const Rule rule = rules[blockIdx.x];
    scratch += (size_t)blockIdx.x * vocabulary;
    if (threadIdx.x == 0) plausible = 0;
    FOR_EACH(at, rule.repeated_count) {
        float logit = rule.original[rule.repeated[at]], penalty = rule.repetition_penalty;
        rule.added[rule.repeated[at]] += (logit > 0 ? logit / penalty : logit * penalty) - logit;
    }
    __syncthreads();
    auto added = [&](unsigned token) { return rule.added ? rule.added[token] : 0.f; };

    u64 favourite = 0, best = 0;
    unsigned faults = 0;
    FOR_EACH(token, vocabulary) {
        faults += !isfinite(rule.original[token]);
        favourite = max(favourite, candidate(rule.original[token] + added(token), token));
    }
    favourite = block_max(favourite);
    float floor = fmaxf(value_of(favourite) + rule.log_alpha, -FLT_MAX), origin = rule.original[token_of(favourite)];
    FOR_EACH(token, vocabulary) {
        if (!(rule.original[token] + added(token) >= floor)) continue;
        float weak = rule.weak ? rule.weak[token] : 0.f;
        float score = rule.original_weight * (rule.original[token] - origin) + rule.weak_weight * weak + added(token);
        faults += !isfinite(weak);
        best = max(best, scratch[atomicAdd(&plausible, 1u)] = candidate(score, token));
    }
    best = block_max(best), faults = block_sum(faults);

    bool draws = rule.temperature > 0 && plausible > 1 && !faults;
    unsigned token = draws ? draw(rule, {scratch, plausible, vocabulary}, value_of(best)) : token_of(best);
    if (threadIdx.x == 0) {
        picks[blockIdx.x] = {token, token_of(favourite), token_of(best), plausible, !faults && plausible};
    }
}
