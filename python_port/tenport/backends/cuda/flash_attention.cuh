// Attention with heads of 64 on Hopper. Each of a block's two warpgroups takes 64 queries, and keeps
// their running softmax in registers. Keys and values pass through shared memory, 64 at a time.
//
// The queries stay in shared memory. ptxas 13.0 may overwrite registers that only wgmma reads again
// in a loop's next turn.
constexpr u32 SPANS = (TOKENS + 127) / 128, TILES = (KEYS + 63) / 64, STAGE_BYTES = 2 * BOX_BYTES;
// A stage is filled again this many turns after its use, so that the wait for it is short.
constexpr u32 SLACK = 2;
// A row's peak stands until a score passes it by this much. Weights may then be over 1, and the sums
// are seldom scaled again.
constexpr f32 LEEWAY = 5, UNDERFLOW = 104, LARGE = 256;

INLINE void load_tokens(u32 to, const TensorMap& map, u32 barrier, u32 head, u32 token, u32 batch) {
  asm volatile(BULK_COPY("4d.shared::cluster.global", " [%0], [%1, {%3, %4, %5, %6}], [%2];")
               :: "r"(to), "l"(&map), "r"(barrier), "r"(0), "r"(head), "r"(token), "r"(batch) : "memory");
}

#define EIGHT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                 "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
// Adds the product of weights, which are in registers, and a tile of values.
INLINE void add_weighted(f32 (&sums)[32], u32 (&a)[16], u32 tile) {
  hold(sums);
#pragma unroll
  for (int i = 0; i < 16; i++) asm volatile("" : "+r"(a[i]) :: "memory");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (u32 i = 0; i < 16; i += 4)
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20,"
                 " %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
                 : "r"(a[i]), "r"(a[i + 1]), "r"(a[i + 2]), "r"(a[i + 3]), "l"(operand(tile, i / 4, true)));
  await_products(sums);
}

extern "C" __global__ void __launch_bounds__(256, 2)
kernel(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
#if BIAS
       const BIAS_TYPE* bias,
#endif
       u16* out,
#if LOGS
       f32* logs,
#endif
       bool independent) {
  const u32 asked = shared_memory(), stages = asked + 2 * BOX_BYTES, full = stages + STAGES * STAGE_BYTES;
  const u32 empty = full + 8 * STAGES, arrived = empty + 8 * STAGES;
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, column = lane % 4 * 2;
  // Causal queries that come late have the most work, and go first.
  const u32 count = gridDim.x / SPANS, line = CAUSAL ? blockIdx.x % count : blockIdx.x / SPANS;
  const u32 top = (CAUSAL ? SPANS - 1 - blockIdx.x / count : blockIdx.x % SPANS) * 128;
  const u32 head = line % HEADS, batch = line / HEADS;
  // This thread's two queries are `first` and `first + 8`. A causal one sees this far ahead.
  const int first = top + warp * 16 + lane / 4, ahead = KEYS - TOKENS;
  const u32 tiles = CAUSAL ? min(TILES, (u32)max((int)top + 127 + ahead, 0) / 64 + 1) : TILES;
  const auto fetch = [&](u32 tile) {
    const u32 to = stages + tile % STAGES * STAGE_BYTES, barrier = full + tile % STAGES * 8;
    expect_bytes(barrier, STAGE_BYTES);
    load_tokens(to, k, barrier, head / SHARING, tile * 64, batch);
    load_tokens(to + BOX_BYTES, v, barrier, head / SHARING, tile * 64, batch);
  };
#if BIAS
  // For this thread's scores `i` and `i + 1`, in the tile where its first key is `left`.
  const auto bias_beside = [&](int left, int i) -> Lanes<BIAS_TYPE, 2> {
    const BIAS_TYPE* row = bias + batch * B0 + head * B1 + min(first + i % 4 * 4, TOKENS - 1) * B2;
    const int key = left + i / 4 * 8;
    if (KEYS % 2) return {{row[min(key, KEYS - 1)], row[min(key + 1, KEYS - 1)]}};
    return *(const Lanes<BIAS_TYPE, 2>*)(row + (KEYS % 64 ? min(key, KEYS - 2) : key));
  };
#endif
  if (threadIdx.x == 0) {
    prefetch(q), prefetch(k), prefetch(v);
    for (u32 i = 0; i < STAGES; i++) make_barrier(full + 8 * i, 1), make_barrier(empty + 8 * i, 8);
    make_barrier(arrived, 1);
  }
  share_barriers<1>();
  await_predecessor(independent);
  if (threadIdx.x == 0) {
    expect_bytes(arrived, 2 * BOX_BYTES);
    for (u32 i = 0; i < 2; i++) load_tokens(asked + i * BOX_BYTES, q, arrived, head, top + i * 64, batch);
    for (u32 tile = 0; tile < min(tiles, (u32)STAGES); tile++) fetch(tile);
  }
  __syncwarp();

#if BIAS
  // Of a bias that is the same for all queries, each lane looks at two keys a turn ahead, since
  // padding leaves most tiles level.
  Lanes<BIAS_TYPE, 2> sample = bias_beside(lane * 2, 0);
#endif
  wait_for(arrived, 0);
  const f32 none = __uint_as_float(0xff800000);
  f32 sums[32] = {}, peaks[2] = {none, none}, bases[2] = {}, totals[2] = {};
  bool is_large = false;
  Ring<STAGES> stage;

#pragma unroll 1
  for (u32 tile = 0; tile < tiles; tile++, stage.advance()) {
    if (TILES > STAGES && threadIdx.x == 0 && tile >= SLACK && tile - SLACK + STAGES < tiles) {
      wait_for(empty + (tile - SLACK) % STAGES * 8, (tile - SLACK) / STAGES % 2);
      fetch(tile - SLACK + STAGES);
    }
    __syncwarp();
    const u32 from = stages + stage.at * STAGE_BYTES;
    const int left = tile * 64 + column;
    f32 scores[32];
    u32 weights[16];
    // A positive scale can wait for the exponent, and so can a bias that is the same all over the tile.
#if BIAS
    const f32 level = B2 ? 0 : __shfl_sync(~0u, FROM_BIAS(sample.at[0]), 0);
    const bool is_late = B2 == 0 && SCALE > 0 && __all_sync(~0u, FROM_BIAS(sample.at[0]) == level && FROM_BIAS(sample.at[1]) == level);
    const f32 offset = is_late ? level : 0;
    if (B2 == 0) sample = bias_beside(min(tile + 1, TILES - 1) * 64 + lane * 2, 0);
    // Where registers allow, any other bias is on its way during the product.
    constexpr bool IS_EARLY = B2 != 0 && sizeof(BIAS_TYPE) == 2 && KEYS % 2 == 0;
    Lanes<BIAS_TYPE, 2> early[16];
#pragma unroll
    for (int i = 0; i < 32 * IS_EARLY; i += 2) early[i / 2] = bias_beside(left, i);
#else
    const bool is_late = SCALE > 0;
    const f32 offset = 0;
#endif
    wait_for(full + 8 * stage.at, stage.phase);
    multiply_tiles(scores, asked + warp / 4 * BOX_BYTES, false, from, false, false);

    const f32 rate = is_late ? SCALE : 1.0f;
    if (!is_late) {
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
#if BIAS
        const Lanes<BIAS_TYPE, 2> both = IS_EARLY ? early[i / 2] : bias_beside(left, i);
        for (int j = 0; j < 2; j++) scores[i + j] = fmaf(scores[i + j], SCALE, FROM_BIAS(both.at[j]));
#else
        for (int j = 0; j < 2; j++) scores[i + j] *= SCALE;
#endif
      }
    }
    if ((KEYS % 64 && tile == TILES - 1) || (CAUSAL && (int)tile * 64 + 63 > (int)(top + warp * 16) + ahead)) {
#pragma unroll
      for (int i = 0; i < 32; i++) {
        const int last = CAUSAL ? min(KEYS - 1, first + i / 2 % 2 * 8 + ahead) : KEYS - 1;
        if (i / 4 * 8 + i % 2 > last - left) scores[i] = none;
      }
    }
    f32 highest[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      highest[r] = larger(scores[2 * r], scores[2 * r + 1]);
#pragma unroll
      for (int i = 2 * r + 4; i < 32; i += 4) highest[r] = larger(highest[r], larger(scores[i], scores[i + 1]));
      highest[r] = fmaf(highest[r], rate, offset);
    }
    // Where a mask hides the whole tile, every weight would underflow. The values are still multiplied
    // by those zeros, so that one which is not finite has its effect.
    if (BIAS && __all_sync(~0u, highest[0] - peaks[0] < -UNDERFLOW && highest[1] - peaks[1] < -UNDERFLOW)) {
#pragma unroll
      for (int i = 0; i < 16; i++) weights[i] = 0;
    } else {
      if (!__all_sync(~0u, highest[0] - peaks[0] < LEEWAY && highest[1] - peaks[1] < LEEWAY)) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
          f32 peak = fmaxf(peaks[r], highest[r]);
          for (int reach = 1; reach < 4; reach *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, reach));
          bases[r] = peak == none ? 0 : peak;
          const f32 decay = fast_exp(peaks[r] - bases[r]);
          peaks[r] = peak, totals[r] *= decay;
#pragma unroll
          for (int i = 2 * r; i < 32; i += 4) sums[i] *= decay, sums[i + 1] *= decay;
        }
        is_large = __any_sync(~0u, fmaxf(fabsf(bases[0]), fabsf(bases[1])) > LARGE);
      }
      // One fma gives the exponent, unless the peak is so large that it must be taken off exactly.
      f32 slope = rate * LOG2E, shifts[2] = {bases[0] * -LOG2E, bases[1] * -LOG2E};
      if (is_large || offset != 0) {
#pragma unroll
        for (int i = 0; i < 32; i++) scores[i] = fmaf(scores[i], rate, offset) - bases[i / 2 % 2];
        slope = LOG2E, shifts[0] = shifts[1] = 0;
      }
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        const f32 shift = shifts[i / 2 % 2];
        const f32 low = fast_exp2(fmaf(scores[i], slope, shift)), high = fast_exp2(fmaf(scores[i + 1], slope, shift));
        weights[i / 2] = pair(low, high), totals[i / 2 % 2] += low + high;
      }
    }
    add_weighted(sums, weights, from + BOX_BYTES);
    if (TILES > STAGES && lane == 0) arrive(empty + 8 * stage.at);
  }

#pragma unroll
  for (int r = 0; r < 2; r++) {
    f32 total = totals[r] + __shfl_xor_sync(~0u, totals[r], 1);
    total += __shfl_xor_sync(~0u, total, 2);
    if (total == 0) total = 1;
    const u32 token = first + r * 8;
    const f32 inverse = __fdividef(1.0f, total);
    u16* to = out + ((batch * TOKENS + token) * HEADS + head) * 64 + lane % 2 * 8 + lane / 2 % 2 * 4;
    // Neighbouring lanes swap pairs, so that each stores 8 bytes and a quad a whole sector.
#pragma unroll
    for (int i = 2 * r; i < 32; i += 8) {
      const u32 left = pair(sums[i] * inverse, sums[i + 1] * inverse), right = pair(sums[i + 4] * inverse, sums[i + 5] * inverse);
      const u32 other = __shfl_xor_sync(~0u, lane % 2 ? left : right, 1);
      if (token < TOKENS) *(Lanes<u32, 2>*)(to + i / 4 * 8) = {{lane % 2 ? other : left, lane % 2 ? right : other}};
    }
#if LOGS
    if (column == 0 && token < TOKENS)
      logs[(batch * HEADS + head) * TOKENS + token] = bases[r] + logf(total);
#endif
  }
  finish_in_order(independent);
}
