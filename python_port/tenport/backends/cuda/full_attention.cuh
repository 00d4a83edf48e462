// Attention in f32, with no tensor cores to round it and no matrix of scores in memory. A block
// takes 128 queries of one head, and 64 keys at a time. A thread has 8 queries, and an eighth of
// their keys and of their sums.
constexpr u32 PITCH = DIM + 4, WEIGHTS_PITCH = 72, SPANS = (TOKENS + 127) / 128;
typedef Lanes<f32, 4> Four;
#define NONE __uint_as_float(0xff800000)

// Rows past the `end` become zeros.
template <u32 COUNT> INLINE void stage(f32* to, const f32* from, u64 stride, u32 first, u32 end) {
#pragma unroll
  for (u32 i = threadIdx.x; i < COUNT * DIM / 4; i += 128) {
    const u32 row = i / (DIM / 4), at = i % (DIM / 4) * 4;
    copy_soon(to + row * PITCH + at, from + min(first + row, end - 1) * stride + at, first + row < end);
  }
}

INLINE f32 across_row(f32 x, bool sums) {
#pragma unroll
  for (int reach = 1; reach < 8; reach *= 2) {
    const f32 other = __shfl_xor_sync(~0u, x, reach);
    x = sums ? x + other : larger(x, other);
  }
  return x;
}

extern "C" __global__ void __launch_bounds__(128)
kernel(const f32* q, const f32* k, const f32* v,
#if BIAS
       const f32* bias,
#endif
       f32* out,
#if LOGS
       f32* logs,
#endif
       bool independent) {
  extern __shared__ __align__(16) f32 queries[];
  f32 *keys = queries + 128 * PITCH, *values = keys + 64 * PITCH, *weights = values + 64 * PITCH;
  const u32 x = threadIdx.x % 8, y = threadIdx.x / 8, top = (SPANS - 1 - blockIdx.x % SPANS) * 128;
  const u32 head = blockIdx.x / SPANS % HEADS, batch = blockIdx.x / SPANS / HEADS;
  k += batch * K0 + head / SHARING * K2, v += batch * V0 + head / SHARING * V2;
  await_predecessor(independent);
  stage<128>(queries, q + batch * Q0 + head * Q2, Q1, top, TOKENS), stage<64>(keys, k, K1, 0, KEYS);

  f32 sums[8][DIM / 8] = {}, peak[8], total[8] = {};
  for (u32 r = 0; r < 8; r++) peak[r] = NONE;
  const int end = CAUSAL ? min(KEYS, (int)top + 128 + KEYS - TOKENS) : KEYS;
#pragma unroll 1
  for (int first = 0; first < end; first += 64) {
    // The values come while the keys are used, and the next keys while the values are.
    await_copies();
    stage<64>(values, v, V1, first, KEYS);
    f32 scores[8][8] = {};
#pragma unroll 2
    for (u32 at = 0; at < DIM; at += 4) {
      Four a[8], b[8];
      for (u32 i = 0; i < 8; i++)
        a[i] = *(Four*)(queries + (y + 16 * i) * PITCH + at), b[i] = *(Four*)(keys + (x + 8 * i) * PITCH + at);
#pragma unroll
      for (u32 i = 0; i < 256; i++)
        scores[i / 8 % 8][i % 8] = fmaf(a[i / 8 % 8].at[i / 64], b[i % 8].at[i / 64], scores[i / 8 % 8][i % 8]);
    }

#pragma unroll
    for (u32 r = 0; r < 8; r++) {
      const u32 token = min(top + y + 16 * r, TOKENS - 1u);
      f32 highest = peak[r];
#pragma unroll
      for (u32 i = 0; i < 8; i++) {
        const int key = first + x + 8 * i;
        f32& score = scores[r][i] *= SCALE;
#if BIAS
        if (key < KEYS) score += bias[batch * B0 + head * B1 + token * B2 + key];
#endif
        if ((KEYS % 64 && key >= KEYS) || (CAUSAL && key > (int)token + KEYS - TOKENS)) score = NONE;
        highest = larger(highest, score);
      }
      highest = across_row(highest, false);
      const f32 level = highest == NONE ? 0 : highest, kept = __expf(peak[r] - level);
      peak[r] = highest, total[r] *= kept;
      for (u32 i = 0; i < 8; i++)
        total[r] += weights[(y + 16 * r) * WEIGHTS_PITCH + x + 8 * i] = __expf(scores[r][i] - level);
      for (u32 i = 0; i < DIM / 8; i++) sums[r][i] *= kept;
    }
    await_copies();
    if (first + 64 < end) stage<64>(keys, k, K1, first + 64, KEYS);

#pragma unroll 2
    for (u32 key = 0; key < 64; key += 4) {
      Four a[8];
      for (u32 r = 0; r < 8; r++) a[r] = *(Four*)(weights + (y + 16 * r) * WEIGHTS_PITCH + key);
#pragma unroll
      for (u32 n = 0; n < 4; n++)
#pragma unroll
        for (u32 j = 0; j < DIM / 32; j++) {
          const Four b = *(Four*)(values + (key + n) * PITCH + j * 32 + x * 4);
          for (u32 i = 0; i < 32; i++) sums[i / 4][j * 4 + i % 4] = fmaf(a[i / 4].at[n], b.at[i % 4], sums[i / 4][j * 4 + i % 4]);
        }
    }
  }
  if (CAUSAL && end <= 0) await_copies();

#pragma unroll
  for (u32 r = 0; r < 8; r++) {
    const u32 token = top + y + 16 * r;
    f32 all = across_row(total[r], true);
    if (all == 0) all = 1, peak[r] = 0;
    if (token >= TOKENS) continue;
    const f32 inverse = 1 / all;
    for (u32 j = 0; j < DIM / 32; j++) {
      Four four;
      for (u32 i = 0; i < 4; i++) four.at[i] = sums[r][j * 4 + i] * inverse;
      *(Four*)(out + ((batch * TOKENS + token) * HEADS + head) * DIM + j * 32 + x * 4) = four;
    }
#if LOGS
    if (x == 0) logs[(batch * HEADS + head) * TOKENS + token] = peak[r] + logf(all);
#endif
  }
  finish_in_order(independent);
}
