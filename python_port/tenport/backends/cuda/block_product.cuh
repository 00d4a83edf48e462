// A few rows of x times a weight in one of GGUF's block types, which is read once and unpacked in
// registers. The sizes are those of a `Format` in ops/block_quantized.py.
//
// A block makes TILE rows of as many strips of 32 columns as it has SIDES. A strip's warps share out
// the inputs in runs of RUN steps, and each keeps DEPTH runs in flight. A step is 32 inputs. In it,
// lane (quad, slot) takes inputs 8 slot to 8 slot + 7 of columns 4 quad to 4 quad + 3.
// With EARLY, which needs a TILE of 8, a run's share of x is in flight beside it.
constexpr u32 PARTS = WARPS / SIDES;
constexpr u32 RUN = NESTED ? 4 : 2, RUNS = SIZE / 32 / RUN, RUNS_A_UNIT = UNIT / 32 / RUN;
constexpr u32 BOTH = 0x10001, MAGIC = IS_F16 ? 0x6400 : 0x4300, ONES = (IS_F16 ? 0x3c00 : 0x3f80) * BOTH;

typedef Lanes<u32, 4> Four;
struct Run { Four low[RUN][LOW / 4], high[RUN], scales, minima, halves; };

// `strip` points to this lane's columns of the first word.
INLINE void fetch(Run& to, const Four* strip, u32 run, u32 slot) {
  const Four* unit = strip + run / RUNS_A_UNIT * WORDS * 8;
  const u32 step = run % RUNS_A_UNIT * RUN;
  const Four *low = unit + (step * LOW + slot * (LOW / 4)) * 8, *high = unit + (step * HIGH + slot * HIGH / 4) * 8;
#pragma unroll
  for (u32 s = 0; s < RUN; s++) {
#pragma unroll
    for (u32 w = 0; w < LOW / 4; w++) to.low[s][w] = streamed(low + (s * LOW + w) * 8);
    if (HIGH) to.high[s] = streamed(high + (HIGH_AT + s * HIGH) * 8);
  }
  if (NESTED) to.scales = streamed(unit + (SCALES_AT + (step + slot) * (32 / GROUP) / 4) * 8);
  if (HAS_MINIMUM) to.minima = streamed(unit + (MINIMA_AT + step / 4) * 8);
  to.halves = streamed(unit + (WORDS - 1) * 8);
}

// For rows 8 n to 8 n + 7, in step `s` from `x`. Past the last row, any will do.
INLINE Four inputs_at(const u16* x, u32 rows, u32 n, u32 s) {
  return ((const Four*)(x + min(8 * n + threadIdx.x % 32 / 4, rows - 1) * SIZE))[4 * s];
}
INLINE void fetch(Four (&to)[RUN], const u16* x, u32 run, u32 rows) {
#pragma unroll
  for (u32 s = 0; s < RUN * EARLY; s++) to[s] = inputs_at(x + run * RUN * 32, rows, 0, s);
}

INLINE u32 fused(u32 a, u32 b, u32 c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Two halves for a column: the scales of the run's two steps. If scales are nested, they are for
// step `slot` alone: its two scales, or its one scale and its minimum, negated.
INLINE u32 factors(const Run& run, u32 c, u32 slot) {
  const f32 first = from_f16(run.halves.at[c]), second = from_f16(run.halves.at[c] >> 16);
  if (!NESTED) return pair(first, second);
  const u32 bytes = run.scales.at[c] >> slot * (32 / GROUP) % 4 * 8;
  if (HAS_MINIMUM) return pair(first * (u8)bytes, -second * (u8)(run.minima.at[c] >> slot * 8));
  return pair(first * (s8)bytes, first * (s8)(bytes >> 8));
}

// Pair `i` of a lane's codes, less their offset, as exact halves. They are written into the mantissa
// of a power of two, which is then taken away.
INLINE u32 integers(const Run& run, u32 s, u32 c, u32 i, u32 slot) {
  const u32 word = run.low[s][i * LOW / 16].at[c] >> i * LOW % 16;
  // bf16 has room for 7 bits. The eighth chooses between taking away 256 and 128.
  if (LOW == 8 && !IS_F16)
    return fused(masked<0x7f * BOTH, MAGIC * BOTH>(word), ONES, masked<0x80 * BOTH, 0xc380 * BOTH>(word));
  u32 codes = masked<((1 << LOW) - 1) * BOTH, MAGIC * BOTH>(word);
  if (HIGH) codes |= (run.high[s].at[c] >> slot * 4 * HIGH % 16 >> i * HIGH & ((1 << HIGH) - 1) * BOTH) << LOW;
  return fused(codes, ONES, (0x8000 + MAGIC + OFFSET) * BOTH);
}

INLINE void add_run(f32 (&sums)[TILE / 8][2][4], const Run& run, const Four (&early)[RUN], const u16* x, u32 rows) {
  const u32 slot = threadIdx.x % 4;
  u32 own[4];
#pragma unroll
  for (u32 c = 0; c < 4; c++) own[c] = factors(run, c, slot);
#pragma unroll
  for (u32 s = 0; s < RUN; s++) {
    u32 weights[2][2][4];
#pragma unroll
    for (u32 c = 0; c < 4; c++) {
      const u32 both = NESTED ? __shfl_sync(~0u, own[c], s, 4) : own[c];
      const bool is_second = NESTED ? GROUP == 16 && slot >= 2 : s == 1;
      const u32 scale = __byte_perm(both, 0, is_second ? 0x3232 : 0x1010);
      const u32 least = HAS_MINIMUM ? __byte_perm(both, 0, 0x3232) : 0;
#pragma unroll
      for (u32 i = 0; i < 4; i++)
        weights[i / 2][c / 2][i % 2 * 2 + c % 2] = fused(integers(run, s, c, i, slot), scale, least);
    }
#pragma unroll
    for (u32 n = 0; n < TILE / 8; n++) {
      const Four in = EARLY ? early[s] : inputs_at(x, rows, n, s);
#pragma unroll
      for (u32 i = 0; i < 4; i++) multiply(sums[n][i % 2], weights[i / 2][i % 2], in.at[i & 2], in.at[i | 1]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS)
kernel(const u16* x, const Four* blocks, u16* out, u64 all_rows, u32 order) {
  __shared__ f32 shares[WARPS][TILE][32];
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), quad = threadIdx.x % 32 / 4, slot = threadIdx.x % 4;
  const u32 side = warp % SIDES, part = warp / SIDES;
  const u32 tiles = ((u32)all_rows + TILE - 1) / TILE, strip = blockIdx.x / tiles * SIDES + side;
  const u32 top = blockIdx.x % tiles * TILE, rows = min((u32)all_rows - top, (u32)TILE);
  blocks += (u64)strip * (SIZE / UNIT) * WORDS * 8 + quad, x += top * SIZE + slot * 8;

  // Weights that the kernels ahead do not write are fetched while those still run.
  if (order != SETTLED) await_predecessor(order == INDEPENDENT);
  Run runs[DEPTH];
#pragma unroll
  for (u32 d = 0; d < DEPTH; d++) fetch(runs[d], blocks, min(part + d * PARTS, RUNS - 1), slot);
  if (order == SETTLED) await_predecessor(false);
  Four inputs[DEPTH][RUN];
#pragma unroll
  for (u32 d = 0; d < DEPTH; d++) fetch(inputs[d], x, min(part + d * PARTS, RUNS - 1), rows);

  f32 sums[TILE / 8][2][4] = {};
#pragma unroll 1
  for (u32 first = part; first < RUNS; first += DEPTH * PARTS)
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      const u32 run = first + d * PARTS, next = run + DEPTH * PARTS;
      if (run >= RUNS) break;
      add_run(sums, runs[d], inputs[d], x + run * RUN * 32, rows);
      if (next >= RUNS) continue;
      fetch(runs[d], blocks, next, slot);
      fetch(inputs[d], x, next, rows);
    }

#pragma unroll
  for (u32 i = 0; i < TILE; i++)
    shares[warp][i / 8 * 8 + slot * 2 + i % 2][quad * 4 + i / 2 % 4] = sums[i / 8][i / 4 % 2][i % 4];
  __syncthreads();
#pragma unroll 1
  for (u32 row = part, at = threadIdx.x % 32; row < rows; row += PARTS) {
    f32 total = 0;
#pragma unroll
    for (u32 w = 0; w < PARTS; w++) total += shares[w * SIDES + side][row][at];
    out[(top + row) * COLUMNS + strip * 32 + at] = pair(total, 0);
  }
  finish_in_order(order == INDEPENDENT);
}
