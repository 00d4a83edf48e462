// Attention of a few queries over many keys. The heads that share a key head are the ROWS of one
// product. A block's warps take its keys by turns, straight from memory, and their softmaxes are
// merged at the end. With several PARTS, blocks share the keys too, and a second kernel MERGES those.
//
// With a PAGE size, keys are found through a block table, and end at a length. A sequence with more
// queries than fit is cut into several CHUNKS of TOKENS, each of which counts as a batch entry.
constexpr u32 ROWS = TOKENS * SHARING, GROUPS = HEADS / SHARING, RUN = DIM / 8;
// A row's part is its sums, its peak and its total.
constexpr u32 PITCH = DIM + 2;
// A sequence of up to this length is left to one block, which needs no merging.
constexpr int SHORT = 2 * WARPS * TURN;
#define NONE __uint_as_float(0xff800000)

#if LOGS
#define RESULTS u16* out, f32* logs
#else
#define RESULTS u16* out
#endif

struct Merged { f32 sum, peak, total; };

template <u32 COUNT> INLINE Merged merge(const f32* parts, u32 row, u32 at) {
  Merged all = {0, NONE, 0};
#pragma unroll 8
  for (u32 i = 0; i < COUNT; i++) all.peak = larger(all.peak, parts[(i * ROWS + row) * PITCH + DIM]);
#pragma unroll 8
  for (u32 i = 0; i < COUNT; i++) {
    const f32* part = parts + (i * ROWS + row) * PITCH;
    const f32 share = fast_exp(part[DIM] - (all.peak == NONE ? 0 : all.peak));
    all.sum += share * part[at], all.total += share * part[DIM + 1];
  }
  return all;
}

INLINE void finish(RESULTS, Merged all, u32 group, u32 row, u32 at) {
  const u32 batch = group / GROUPS, head = group % GROUPS * SHARING + row % SHARING, token = row / SHARING;
  if (all.total == 0) all.total = 1, all.peak = 0;
  out[((batch * TOKENS + token) * HEADS + head) * DIM + at] = pair(all.sum / all.total, 0);
#if LOGS
  if (at == 0) logs[(batch * HEADS + head) * TOKENS + token] = all.peak + logf(all.total);
#define FINISH(...) finish(out, logs, __VA_ARGS__)
#else
#define FINISH(...) finish(out, __VA_ARGS__)
#endif
}

#if MERGES
extern "C" __global__ void kernel(const f32* parts,
#if PAGE
                                  const s32* lengths,
#endif
                                  RESULTS, bool independent) {
  await_predecessor(independent);
  const u32 group = blockIdx.x / ROWS, row = blockIdx.x % ROWS;
#if PAGE
  if (lengths[group / GROUPS / CHUNKS] <= SHORT) return;
#endif
  FINISH(merge<PARTS>(parts + (u64)group * PARTS * ROWS * PITCH, row, threadIdx.x), group, row, threadIdx.x);
}
#else
extern "C" __global__ void __launch_bounds__(WARPS * 32)
kernel(const u16* q, const u16* k, const u16* v,
#if BIAS
       const BIAS_TYPE* bias,
#elif PAGE
       const s32* tables, const s32* lengths,
#endif
       RESULTS,
#if PARTS > 1
       f32* parts,
#endif
       bool independent) {
  __shared__ f32 found[WARPS * ROWS * PITCH];
  constexpr u32 HALVES = ROWS > 8 ? 2 : 1, TILES = TURN / 8;
  const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  const u32 group = blockIdx.x / PARTS, batch = group / GROUPS, shared = group % GROUPS;
  k += shared * K2 + c * 8, v += shared * V2 + g * RUN;
  await_predecessor(independent);
#if PAGE
  const int length = max(lengths[batch / CHUNKS] - (int)(CHUNKS - 1 - batch % CHUNKS) * TOKENS, 0);
  const u32 count = lengths[batch / CHUNKS] <= SHORT ? 1 : PARTS;
  const auto entry_at = [&](u32 key) { return tables[batch / CHUNKS * (KEYS / PAGE) + min(key, KEYS - 1u) / PAGE]; };
#define PLACE(key) ((key) % PAGE)
#else
  constexpr int length = KEYS, count = PARTS;
  const auto entry_at = [&](u32) { return batch; };
#define PLACE(key) (key)
#endif
  const u32 start = ((WINDOW ? max(length - TOKENS - WINDOW + 1, 0) / TURN : 0) + blockIdx.x % PARTS * WARPS + warp) * TURN;
  // A turn's page is looked up a turn ahead, so that its keys do not wait for that.
  u32 coming = entry_at(start);

  // The inner axis is taken in whatever order lets a thread read 16 bytes at once.
  u32 queries[DIM / 16][4] = {}, token[2], head[2];
#pragma unroll
  for (u32 r = 0; r < HALVES; r++) {
    const u32 row = min(g + 8 * r, ROWS - 1);
    token[r] = row / SHARING, head[r] = shared * SHARING + row % SHARING;
#pragma unroll
    for (u32 j = 0; j < DIM / 32; j++) {
      const auto eight = *(const Lanes<u32, 4>*)(q + batch * Q0 + token[r] * Q1 + head[r] * Q2 + j * 32 + c * 8);
      for (u32 i = 0; i < 4; i++) queries[2 * j + i / 2][i % 2 * 2 + r] = eight.at[i];
    }
  }

  if (blockIdx.x % PARTS >= count) return;

  f32 sums[RUN][4] = {}, peak[2] = {NONE, NONE}, total[2] = {};
#pragma unroll 1
  for (u32 first = start; first < length; first += count * WARPS * TURN) {
    const u64 entry = coming;
    coming = entry_at(first + count * WARPS * TURN);
    constexpr u32 WORDS = RUN % 8 ? 2 : 4;
    Lanes<u32, 4> keys[TILES][DIM / 32];
    Lanes<u32, WORDS> values[TILES * 2][RUN / 2 / WORDS] = {};
    f32 added[TILES][4] = {}, scores[TILES][4] = {};
#pragma unroll
    for (u32 n = 0; n < TILES; n++)
      for (u32 j = 0; j < DIM / 32; j++)
        keys[n][j] = *(const Lanes<u32, 4>*)(k + entry * K0 + PLACE(min(first + n * 8 + g, length - 1u)) * K1 + j * 32);
#pragma unroll
    for (u32 i = 0; i < TILES * 2; i++) {
      const u32 key = first + i / 2 * 8 + c * 2 + i % 2;
      if (key >= length) continue;
      for (u32 j = 0; j < RUN / 2 / WORDS; j++)
        values[i][j] = ((const Lanes<u32, WORDS>*)(v + entry * V0 + PLACE(key) * V1))[j];
#if BIAS
      for (u32 r = 0; r < HALVES; r++)
        added[i / 2][2 * r + i % 2] = FROM_BIAS(bias[batch * B0 + head[r] * B1 + token[r] * B2 + key]);
#endif
    }
#pragma unroll
    for (u32 n = 0; n < TILES; n++)
      for (u32 d = 0; d < DIM / 16; d++)
        multiply(scores[n], queries[d], keys[n][d / 2].at[d % 2 * 2], keys[n][d / 2].at[d % 2 * 2 + 1]);

#pragma unroll
    for (u32 r = 0; r < HALVES; r++) {
      f32 highest = peak[r];
#pragma unroll
      for (u32 i = 0; i < TILES * 2; i++) {
        const int key = first + i / 2 * 8 + c * 2 + i % 2;
        f32& score = scores[i / 2][2 * r + i % 2];
        score = score * SCALE + added[i / 2][2 * r + i % 2];
        const int behind = (int)token[r] + length - TOKENS - key;
        if (key >= length || (CAUSAL && behind < 0) || (WINDOW && behind >= WINDOW)) score = NONE;
        highest = larger(highest, score);
      }
      highest = larger(highest, __shfl_xor_sync(~0u, highest, 1));
      highest = larger(highest, __shfl_xor_sync(~0u, highest, 2));
      const f32 level = highest == NONE ? 0 : highest, kept = fast_exp(peak[r] - level);
      peak[r] = highest, total[r] *= kept;
#pragma unroll
      for (u32 i = 0; i < TILES * 2; i++) {
        f32& score = scores[i / 2][2 * r + i % 2];
        total[r] += score = fast_exp(score - level);
      }
#pragma unroll
      for (u32 t = 0; t < RUN; t++) sums[t][2 * r] *= kept, sums[t][2 * r + 1] *= kept;
    }

#pragma unroll
    for (u32 n = 0; n < TILES; n += 2) {
      const f32 *left = scores[n], *right = scores[n + 1];
      const u32 weights[4] = {
          pair(left[0], left[1]), pair(left[2], left[3]), pair(right[0], right[1]), pair(right[2], right[3])};
#pragma unroll
      for (u32 t = 0; t < RUN; t++) {
        const u32 j = t / 2 / WORDS, word = t / 2 % WORDS, picked = t % 2 ? 0x7632 : 0x5410;
        multiply(sums[t], weights, __byte_perm(values[2 * n][j].at[word], values[2 * n + 1][j].at[word], picked),
                 __byte_perm(values[2 * n + 2][j].at[word], values[2 * n + 3][j].at[word], picked));
      }
    }
  }

#pragma unroll
  for (u32 r = 0; r < HALVES; r++) {
    total[r] += __shfl_xor_sync(~0u, total[r], 1);
    total[r] += __shfl_xor_sync(~0u, total[r], 2);
    if (g + 8 * r >= ROWS) continue;
    f32* part = found + (warp * ROWS + g + 8 * r) * PITCH;
#pragma unroll
    for (u32 t = 0; t < 2 * RUN; t++) part[2 * c * RUN + t] = sums[t % RUN][2 * r + t / RUN];
    if (c == 0) part[DIM] = peak[r], part[DIM + 1] = total[r];
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < ROWS * DIM; i += WARPS * 32) {
    const u32 row = i / DIM, at = i % DIM;
    const Merged all = merge<WARPS>(found, row, at);
    if (count == 1) FINISH(all, group, row, at);
#if PARTS > 1
    f32* part = parts + ((u64)blockIdx.x * ROWS + row) * PITCH;
    if (count > 1) part[at] = all.sum;
    if (count > 1 && at == 0) part[DIM] = all.peak, part[DIM + 1] = all.total;
#endif
  }
  finish_in_order(independent);
}
#endif
