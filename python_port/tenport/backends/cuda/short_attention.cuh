// Attention over at most 128 keys. A block holds one head's tokens in shared memory. Each of its WARPS
// keeps the scores of 16 queries in registers, laid out as the tensor cores' m16n8k16 product wants.
// The sizes, the strides and the names HALF, BIAS and CAUSAL are defined ahead of this text, and the
// kernel comes after it.
constexpr int PITCH = DIM + 8, THREADS = WARPS * 32;
typedef u16 Token[PITCH];
typedef f32 Sums[DIM / 8][4];
typedef u32 Own[DIM / 16][4];
#define LANE (threadIdx.x % 32)
#define TOP (threadIdx.x / 32 * 16)

// Tokens past the `count` become zeros.
template <u32 ROWS> INLINE void stage(Token* to, const u16* from, u64 stride, u32 count) {
#pragma unroll
  for (u32 start = 0; start < ROWS * DIM / 8; start += THREADS) {
    const u32 i = start + threadIdx.x, token = i / (DIM / 8), at = i % (DIM / 8) * 8;
    if (token < ROWS) copy_soon(&to[token][at], from + min(token, count - 1) * stride + at, token < count);
  }
}

INLINE void read_own(Own& own, const Token* tokens) {
#pragma unroll
  for (int d = 0; d < DIM / 16; d++) LOAD_TILES(own[d], "", &tokens[TOP + LANE % 16][d * 16 + LANE / 16 * 8]);
}

// The dot products of the warp's own 16 tokens with 16 others.
INLINE void add_dots(f32 (&left)[4], f32 (&right)[4], const Own& own, const Token* others) {
#pragma unroll
  for (int d = 0; d < DIM / 16; d++) {
    u32 b[4];
    LOAD_TILES(b, "", &others[LANE % 8 + LANE / 16 * 8][d * 16 + LANE / 8 % 2 * 8]);
    multiply(left, own[d], b[0], b[1]);
    multiply(right, own[d], b[2], b[3]);
  }
}

// Adds the product of 16 by 16 weights and 16 tokens.
INLINE void add_weighted(Sums& sums, const u32 (&weights)[4], const Token* tokens) {
#pragma unroll
  for (int d = 0; d < DIM / 16; d++) {
    u32 b[4];
    LOAD_TILES(b, ".trans", &tokens[LANE % 16][d * 16 + LANE / 16 * 8]);
    multiply(sums[2 * d], weights, b[0], b[1]);
    multiply(sums[2 * d + 1], weights, b[2], b[3]);
  }
}

// Stores the warp's 16 tokens, of a head's `count`, WIDTH apart. They pass through its rows of `spare`,
// so that whole sectors are written.
INLINE void store(u16* head, u32 count, const Sums& sums, Token* spare) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < DIM / 4; i++)
    *(u32*)&spare[TOP + LANE / 4 + i % 2 * 8][i / 2 * 8 + LANE % 4 * 2] = pair(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
  __syncwarp();
#pragma unroll
  for (u32 start = 0; start < 2 * DIM; start += 32) {
    const u32 token = TOP + (start + LANE) / (DIM / 8), at = (start + LANE) % (DIM / 8) * 8;
    if (token < count) *(Lanes<u32, 4>*)(head + token * WIDTH + at) = *(const Lanes<u32, 4>*)&spare[token][at];
  }
}

struct Row { f32 peak, total; };

// Turns the scores of a thread's query `r` into softmax's numerators. A row that sees no key totals 1.
INLINE Row exponentiate(f32 (&scores)[PADDED / 8][4], int r, u32 query, const BIAS_TYPE* bias) {
  const f32 none = __uint_as_float(0xff800000);
  // With no bias, a positive scale can wait until the peak has been taken off.
  const bool is_late = !BIAS && SCALE > 0;
  const f32 rate = is_late ? SCALE : 1.0f;
  Row row = {none, 0};
#pragma unroll
  for (int i = 0; i < PADDED / 4; i++) {
    f32& score = scores[i / 2][2 * r + i % 2];
    const int key = i / 2 * 8 + LANE % 4 * 2 + i % 2;
#if BIAS
    if (KEYS == PADDED || key < KEYS) score = fmaf(score, SCALE, FROM_BIAS(bias[min(query, TOKENS - 1u) * B2 + key]));
#else
    if (!is_late) score *= SCALE;
#endif
    if ((KEYS < PADDED && key >= KEYS) || (CAUSAL && key > (int)query + KEYS - TOKENS)) score = none;
    row.peak = larger(row.peak, score);
  }
  for (int reach = 1; reach < 4; reach *= 2) row.peak = larger(row.peak, __shfl_xor_sync(~0u, row.peak, reach));
  if (row.peak == none) row.peak = 0;
#pragma unroll
  for (int i = 0; i < PADDED / 4; i++) {
    f32& score = scores[i / 2][2 * r + i % 2];
    row.total += score = fast_exp(score - row.peak, rate);
  }
  for (int reach = 1; reach < 4; reach *= 2) row.total += __shfl_xor_sync(~0u, row.total, reach);
  return {row.peak * rate, row.total == 0 ? 1 : row.total};
}
