extern "C" __global__ void __launch_bounds__(THREADS, 4)
kernel(const u16* q, const u16* k, const u16* v,
#if BIAS
       const BIAS_TYPE* bias,
#endif
       u16* out,
#if LOGS
       f32* logs,
#endif
       bool independent) {
  __shared__ __align__(16) Token queries[16 * WARPS], keys[PADDED], values[PADDED];
  constexpr u32 SPANS = (TOKENS + 16 * WARPS - 1) / (16 * WARPS);
  const u32 head = blockIdx.x / SPANS % HEADS, batch = blockIdx.x / SPANS / HEADS, top = blockIdx.x % SPANS * 16 * WARPS;
#if BIAS
  bias += batch * B0 + head * B1;
#else
  const BIAS_TYPE* bias = nullptr;
#endif
  await_predecessor(independent);
  stage<16 * WARPS>(queries, q + batch * Q0 + top * Q1 + head * Q2, Q1, TOKENS - top);
  stage<PADDED>(keys, k + batch * K0 + head / SHARING * K2, K1, KEYS);
  stage<PADDED>(values, v + batch * V0 + head / SHARING * V2, V1, KEYS);
  await_copies();

  Own own;
  f32 scores[PADDED / 8][4] = {}, inverse[2];
  read_own(own, queries);
#pragma unroll
  for (int n = 0; n < PADDED / 16; n++) add_dots(scores[2 * n], scores[2 * n + 1], own, keys + n * 16);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const u32 query = top + TOP + LANE / 4 + r * 8;
    const Row row = exponentiate(scores, r, query, bias);
    inverse[r] = __fdividef(1.0f, row.total);
#if LOGS
    if (LANE % 4 == 0 && query < TOKENS) logs[(batch * HEADS + head) * TOKENS + query] = row.peak + logf(row.total);
#endif
  }

  Sums sums = {};
#pragma unroll
  for (int n = 0; n < PADDED / 16; n++) {
    const f32 *left = scores[2 * n], *right = scores[2 * n + 1];
    const u32 weights[4] = {
        pair(left[0], left[1]), pair(left[2], left[3]), pair(right[0], right[1]), pair(right[2], right[3])};
    add_weighted(sums, weights, values + n * 16);
  }
#pragma unroll
  for (int i = 0; i < DIM / 2; i++) sums[i / 4][i % 4] *= inverse[i / 2 % 2];
  store(out + ((batch * TOKENS + top) * HEADS + head) * DIM, TOKENS - top, sums, queries);
  finish_in_order(independent);
}
