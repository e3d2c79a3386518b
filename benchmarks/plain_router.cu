// The softmax router as it is usually written: a warp for each token, scalar loads, a pass for each statistic,
// expf and division. EXPERTS, SLOTS (at most 32) and the type Logit are defined before this text.

#define DEVICE __device__ __forceinline__
#define EVERY_LANE 0xffffffff

struct bf16 { unsigned short bits; };

#ifndef OPGEN_SIM
template <class T> DEVICE T load(const T* p) { return *p; }
template <class T> DEVICE void store(T* p, T value) { *p = value; }
DEVICE unsigned pack_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

DEVICE float get(const float* p) { return load(p); }
DEVICE float get(const bf16* p) { return __uint_as_float(unsigned(load(p).bits) << 16); }
DEVICE void put(float* p, float x) { store(p, x); }
DEVICE void put(bf16* p, float x) { store(p, bf16{(unsigned short)pack_bf16(x, 0.0f)}); }

DEVICE float warp_sum(float x) {
    for (int bit = 16; bit > 0; bit /= 2) x += __shfl_xor_sync(EVERY_LANE, x, bit);
    return x;
}

struct Row { float peak, total; int id; bool valid; };

// The softmax's statistics, this lane's id, and whether all ids are in range.
DEVICE Row prepare(const Logit* logits, const int* ids, int lane) {
    float peak = __uint_as_float(0xff800000), total = 0.0f;
    for (int e = lane; e < EXPERTS; e += 32) peak = fmaxf(peak, get(logits + e));
    for (int bit = 16; bit > 0; bit /= 2) peak = fmaxf(peak, __shfl_xor_sync(EVERY_LANE, peak, bit));
    for (int e = lane; e < EXPERTS; e += 32) total += expf(get(logits + e) - peak);
    const int id = lane < SLOTS ? load(ids + lane) : 0;
    const bool valid = __all_sync(EVERY_LANE, 0 <= id && id < EXPERTS);
    return {peak, warp_sum(total), valid ? id : 0, valid};
}

extern "C" __global__ void __launch_bounds__(128) plain_forward(
        const Logit* __restrict__ logits, const int* __restrict__ ids, float* __restrict__ weights, long long tokens,
        float scale) {
    const long long token = blockIdx.x * 4LL + threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    if (token >= tokens) return;
    logits += token * EXPERTS;
    const Row row = prepare(logits, ids + token * SLOTS, lane);
    const float weight = scale * expf(get(logits + row.id) - row.peak) / row.total;
    if (lane < SLOTS) put(weights + token * SLOTS + lane, row.valid ? weight : __uint_as_float(0x7fffffff));
}

extern "C" __global__ void __launch_bounds__(128) plain_backward(
        const Logit* __restrict__ logits, const int* __restrict__ ids, const float* __restrict__ dweights,
        Logit* __restrict__ dlogits, long long tokens, float scale) {
    const long long token = blockIdx.x * 4LL + threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    if (token >= tokens) return;
    logits += token * EXPERTS;
    const Row row = prepare(logits, ids + token * SLOTS, lane);
    const float dweight = lane < SLOTS ? scale * get(dweights + token * SLOTS + lane) : 0.0f;
    const float mean = warp_sum(dweight * expf(get(logits + row.id) - row.peak) / row.total);
    for (int first = 0; first < EXPERTS; first += 32) {
        const int e = first + lane;
        float direct = 0.0f;
        for (int slot = 0; slot < SLOTS; ++slot) {
            const float share = __shfl_sync(EVERY_LANE, dweight, slot);
            if (__shfl_sync(EVERY_LANE, row.id, slot) == e) direct += share;
        }
        if (e < EXPERTS) {
            const float p = expf(get(logits + e) - row.peak) / row.total;
            put(dlogits + token * EXPERTS + e, row.valid ? p * (direct - mean) : __uint_as_float(0x7fffffff));
        }
    }
}
