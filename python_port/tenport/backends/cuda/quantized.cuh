// A few rows of x times a packed weight, which is read once and unpacked in registers.
//
// A block makes 32 columns of TILE rows, and its warps share out the weight's rows in runs of RUN
// steps, each run under one scale. A step is 32 rows. In it, lane (quad, slot) takes rows 8 slot to
// 8 slot + 7 of columns 4 quad to 4 quad + 3. The sizes and names are defined ahead of this text.
//
// With many rows, x is most of what is read. A block then makes several strips of 32 columns, its
// SIDES, whose warps find each other's x in the cache.
constexpr u32 WORDS = BITS / 4, RUNS = SIZE / 32 / RUN, STRIPS = (COLUMNS + 32 * SIDES - 1) / (32 * SIDES);
constexpr u32 PARTS = WARPS / SIDES;
// A pragma takes a constant, but no macro.
constexpr u32 TURNS = UNROLL;

// Four neighbours in a row of the words or of the scales. Past the last column, any will do.
INLINE void load_four(u32 (&to)[4], const u32* row, u32 column) {
#if COLUMNS % 4 == 0
  const auto four = streamed((const Lanes<u32, 4>*)(row + min(column, COLUMNS - 4u)));
#pragma unroll
  for (u32 c = 0; c < 4; c++) to[c] = four.at[c];
#else
#pragma unroll
  for (u32 c = 0; c < 4; c++) to[c] = row[min(column + c, COLUMNS - 1u)];
#endif
}

#if TENSOR_CORES
// A lane's sums are for rows 2 slot and 2 slot + 1 of each 8.
constexpr u32 SUMS = TILE / 4;

// The integers in the low bits of each half of a word, as two exact halves. They are written into
// the mantissa of a power of two, which is then taken away with the codes' offset.
INLINE u32 unpack(u32 word) {
  constexpr u32 BOTH = 0x10001, MASK = ((1 << BITS) - 1) * BOTH, OFFSET = 1 << BITS - 1;
  u32 high, low, pair;
#if IS_F16
  high = masked<MASK, 0x6400 * BOTH>(word), low = (0xe400 + OFFSET) * BOTH;
#elif BITS == 4
  high = masked<MASK, 0x4300 * BOTH>(word), low = (0xc300 + OFFSET) * BOTH;
#else
  // bf16 has room for 7 bits. The eighth chooses between taking away 256 and 128.
  high = masked<0x7f * BOTH, 0x4300 * BOTH>(word), low = masked<0x80 * BOTH, 0xc380 * BOTH>(word);
#endif
  asm("fma.rn." HALF "x2 %0, %1, %2, %3;"
      : "=r"(pair) : "r"(high), "r"((IS_F16 ? 0x3c00 : 0x3f80) * BOTH), "r"(low));
  return pair;
}

INLINE void add_step(f32 (&sums)[SUMS][4], const u32 (&words)[WORDS][4], const T* x, u32 rows) {
  const u32 quad = threadIdx.x % 32 / 4;
  // A word's halves pair rows (i, i + 4) at 4 bits, and (i, i + 2) at 8. So x is paired to match.
  u32 a[4][4];
#pragma unroll
  for (u32 i = 0; i < 4; i++)
#pragma unroll
    for (u32 c = 0; c < 4; c++) a[i][c] = unpack(words[i * WORDS / 4][c] >> i * BITS % 16);
#pragma unroll
  for (u32 n = 0; n < SUMS; n += 2) {
    Lanes<u32, 4> in = {};
    if (4 * n + quad < rows) in = *(const Lanes<u32, 4>*)(x + (4 * n + quad) * SIZE);
#pragma unroll
    for (u32 h = 0; h < 2; h++) {
      const u32 first = in.at[h * WORDS], second = in.at[h * WORDS + 2 / WORDS];
      const u32 b0 = __byte_perm(first, second, 0x5410), b1 = __byte_perm(first, second, 0x7632);
#pragma unroll
      for (u32 c = 0; c < 4; c += 2)
        asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32"
            " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sums[n][c]), "+f"(sums[n + 1][c]), "+f"(sums[n][c + 1]), "+f"(sums[n + 1][c + 1])
            : "r"(a[2 * h][c]), "r"(a[2 * h][c + 1]),
              "r"(a[2 * h + 1][c]), "r"(a[2 * h + 1][c + 1]), "r"(b0), "r"(b1));
    }
  }
}

INLINE void share(f32 (&to)[TILE][32], f32 sum, u32 n, u32 c) {
  to[n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2][threadIdx.x % 32 / 4 * 4 + c] = sum;
}
#else
// A lane's sums are for every row, over its own share of the weight.
constexpr u32 SUMS = TILE;

INLINE void add_step(f32 (&sums)[SUMS][4], const u32 (&words)[WORDS][4], const T* x, u32 rows) {
#pragma unroll
  for (u32 h = 0; h < 8; h += 4) {
    Lanes<T, 4> in[SUMS];
#pragma unroll
    for (u32 n = 0; n < SUMS; n++) in[n] = *(const Lanes<T, 4>*)(x + min(n, rows - 1) * SIZE + h);
#pragma unroll
    for (u32 i = h; i < h + 4; i++)
#pragma unroll
      for (u32 c = 0; c < 4; c++) {
        // The code goes into the mantissa of 2^23, which is then taken away with its offset.
        const u32 word = words[i * BITS / 32][c] >> i * BITS % 32;
        const u32 high = masked<(1 << BITS) - 1, 0x4b000000>(word);
        const f32 weight = __uint_as_float(high) - (8388608 + (1 << BITS - 1));
#pragma unroll
        for (u32 n = 0; n < SUMS; n++)
          sums[n][c] = fmaf(WIDEN(in[n].at[i - h]), weight, sums[n][c]);
      }
  }
}

INLINE void share(f32 (&to)[TILE][32], f32 sum, u32 n, u32 c) {
  sum += __shfl_xor_sync(~0u, sum, 1);
  sum += __shfl_xor_sync(~0u, sum, 2);
  if (threadIdx.x % 4 == 0) to[n][threadIdx.x % 32 / 4 * 4 + c] = sum;
}
#endif

extern "C" __global__ void __launch_bounds__(WARPS * 32, SIDES > 1 ? 1 : 2)
kernel(const T* x, const u32* values, const u32* scales, T* out, u64 all_rows, bool independent) {
  __shared__ f32 shares[WARPS][TILE][32];
  const u32 warp = threadIdx.x / 32, side = warp % SIDES, part = warp / SIDES, slot = threadIdx.x % 4;
  const u32 left = (blockIdx.x % STRIPS * SIDES + side) * 32, column = left + threadIdx.x % 32 / 4 * 4;
  const u32 top = blockIdx.x / STRIPS * TILE, rows = min((u32)all_rows - top, (u32)TILE);
  await_predecessor(independent);

  f32 totals[SUMS][4] = {};
#pragma unroll TURNS
  for (u32 run = part; run < RUNS; run += PARTS) {
    u32 words[RUN][WORDS][4], scale[4];
    const u32* first = values + (u64)(run * RUN * BITS + slot * WORDS) * COLUMNS;
#pragma unroll
    for (u32 s = 0; s < RUN; s++)
#pragma unroll
      for (u32 w = 0; w < WORDS; w++)
        load_four(words[s][w], first + (u64)(s * BITS + w) * COLUMNS, column);
    load_four(scale, scales + (u64)(run / (GROUP / 32 / RUN)) * COLUMNS, column);

    f32 sums[SUMS][4] = {};
#pragma unroll
    for (u32 s = 0; s < RUN; s++)
      add_step(sums, words[s], x + top * SIZE + (run * RUN + s) * 32 + slot * 8, rows);
#pragma unroll
    for (u32 n = 0; n < SUMS; n++)
#pragma unroll
      for (u32 c = 0; c < 4; c++)
        totals[n][c] = fmaf(sums[n][c], __uint_as_float(scale[c]), totals[n][c]);
  }

#pragma unroll
  for (u32 n = 0; n < SUMS; n++)
#pragma unroll
    for (u32 c = 0; c < 4; c++) share(shares[warp], totals[n][c], n, c);
  __syncthreads();
  for (u32 row = part, at = threadIdx.x % 32; row < rows; row += PARTS) {
    f32 total = 0;
#pragma unroll
    for (u32 w = 0; w < PARTS; w++) total += shares[w * SIDES + side][row][at];
    if (left + at < COLUMNS) out[(u64)(top + row) * COLUMNS + left + at] = NARROW(total);
  }
  finish_in_order(independent);
}
