// The gradient, for at most 128 queries too. A block takes one head, and works the weights out again.
// A warp has 16 queries, and then 16 keys, whose weights it finds by way of shared memory.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
kernel(const u16* out, const f32* logs, const u16* g, const u16* q, const u16* k, const u16* v,
#if BIAS
       const BIAS_TYPE* bias,
#endif
       RESULTS bool independent) {
  extern __shared__ __align__(16) Token queries[];
  Token *keys = queries + PADDED, *values = keys + PADDED, *given = values + PADDED;
  const auto shared = (u16 (*)[PADDED + 8])(given + PADDED);
  const u32 column = LANE % 4 * 2, first = TOP + LANE / 4, head = blockIdx.x % HEADS, batch = blockIdx.x / HEADS;
  const u32 by_query = batch * TOKENS * WIDTH + head * DIM, by_key = batch * KEYS * WIDTH + head * DIM;
#if BIAS
  bias += batch * B0 + head * B1;
#else
  const BIAS_TYPE* bias = nullptr;
#endif
  await_predecessor(independent);
  stage<PADDED>(queries, q + batch * Q0 + head * Q2, Q1, TOKENS), stage<PADDED>(keys, k + batch * K0 + head * K2, K1, KEYS);
  stage<PADDED>(values, v + batch * V0 + head * V2, V1, KEYS), stage<PADDED>(given, g + batch * G0 + head * G2, G1, TOKENS);
  u32 results[DIM / 4];
#pragma unroll
  for (int i = 0; i < DIM / 4; i++)
    results[i] = *(const u32*)(out + ((batch * TOKENS + min(first + i % 2 * 8, TOKENS - 1u)) * HEADS + head) * DIM + i / 2 * 8 + column);
  await_copies();

  // For each query, the mean of its weights' cotangents.
  Own own;
  f32 means[2] = {};
  read_own(own, given);
#pragma unroll
  for (int i = 0; i < DIM / 4; i++) {
    const u32 both = own[i / 4][i % 4];
    means[i % 2] = fmaf(WIDEN(both), WIDEN(results[i]), fmaf(WIDEN(both >> 16), WIDEN(results[i] >> 16), means[i % 2]));
  }
  for (int r = 0; r < 2; r++)
    for (int reach = 1; reach < 4; reach *= 2) means[r] += __shfl_xor_sync(~0u, means[r], reach);

  f32 scores[PADDED / 8][4] = {};
  u32 weights[WARPS][4];
  read_own(own, queries);
#pragma unroll
  for (int n = 0; n < WARPS; n++) add_dots(scores[2 * n], scores[2 * n + 1], own, keys + n * 16);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const f32 inverse = __fdividef(1.0f, exponentiate(scores, r, first + r * 8, bias).total);
#pragma unroll
    for (int n = 0; n < PADDED / 8; n++)
      weights[n / 2][n % 2 * 2 + r] = pair(scores[n][2 * r] * inverse, scores[n][2 * r + 1] * inverse);
  }

  const auto share = [&] {
#pragma unroll
    for (int i = 0; i < 4 * WARPS; i++)
      *(u32*)&shared[first + i % 2 * 8][i / 2 * 8 + column] = TOKENS == PADDED || first + i % 2 * 8 < TOKENS ? weights[i / 4][i % 4] : 0;
  };
  // For the warp's 16 keys, the sum of `others` by the shared weights.
  const auto by_keys = [&](u16* to, const Token* others) {
    Sums sums = {};
#pragma unroll
    for (int n = 0; n < WARPS; n++) {
      u32 a[4];
      LOAD_TILES(a, ".trans", &shared[n * 16 + LANE % 8 + LANE / 16 * 8][TOP + LANE / 8 % 2 * 8]);
      add_weighted(sums, a, others + n * 16);
    }
    store(to + by_key, KEYS, sums, values);
  };

  // The weights go to shared memory, and the scores' cotangents take their registers.
  share();
  read_own(own, given);
  Sums sums = {};
#pragma unroll
  for (int n = 0; n < WARPS; n++) {
    f32 dots[2][4] = {};
    add_dots(dots[0], dots[1], own, values + n * 16);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const f32* dot = dots[i / 2] + i % 2 * 2;
      u32& both = weights[n][i];
      both = pair(WIDEN(both) * (dot[0] - means[i % 2]) * SCALE, WIDEN(both >> 16) * (dot[1] - means[i % 2]) * SCALE);
    }
    add_weighted(sums, weights[n], keys + n * 16);
  }
  __syncthreads();
#if HAS_DQ
  store(dq + by_query, TOKENS, sums, values);
#endif
#if HAS_DV
  by_keys(dv, given);
#endif
#if HAS_DK
  __syncthreads();
  share();
  __syncthreads();
  by_keys(dk, queries);
#endif
  finish_in_order(independent);
}
