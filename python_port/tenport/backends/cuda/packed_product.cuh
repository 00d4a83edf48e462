// Many rows of x times a packed weight, on Hopper. A block makes HEIGHT rows of 128 columns. The
// weights are wgmma's left operand, and a warpgroup unpacks 64 columns in registers while others
// multiply. There are two for each of the PHASES, which take the steps by turns, and one more that
// copies operands in. With a SPLIT, the blocks of a cluster share the inner axis too.
constexpr u32 X_BYTES = HEIGHT * 128, WORD_ROWS = 2 * BITS, STRIP_BYTES = WORD_ROWS * 128;
constexpr u32 SCALES_AT = X_BYTES + 4 * STRIP_BYTES, STAGE_BYTES = SCALES_AT + 1024;
// A step has one row of scales, or one for each half.
constexpr u32 STEPS = (INNER + DEPTH - 1) / DEPTH, HALVES = GROUP % DEPTH ? 2 : 1, WARPS = 8 * PHASES;

// A code is written into the mantissa of a power of two, and one fma then takes that and the offset
// away as it scales. For that to be exact, a scale keeps 15 of its 24 bits.
constexpr f32 LOW_POWER = BITS == 4 ? 256 : 32768, HIGH_POWER = BITS == 4 ? 16 : 32768;
struct Scale {
  f32 factor, low, high;
  INLINE Scale(f32 scale = 0) {
    factor = scale != scale ? scale : __uint_as_float(__float_as_uint(scale) + 0x100 & ~0x1ffu);
    low = factor * -(LOW_POWER + (1 << BITS - 1)), high = factor * -(HIGH_POWER + (1 << BITS - 1));
  }
};

// The two weights of a word that lane `slot` of a quad multiplies.
INLINE u32 unpack(u32 word, u32 slot, const Scale& scale) {
  u32 low, high;
  if (BITS == 4) {
    const u32 turned = __funnelshift_l(word, word, 15 - 8 * slot);
    asm("lop3.b32 %0, %1, 0x00078000, %2, 0xea;" : "=r"(low) : "r"(turned), "r"(__float_as_uint(LOW_POWER)));
    asm("lop3.b32 %0, %1, 0x00780000, %2, 0xea;" : "=r"(high) : "r"(turned), "r"(__float_as_uint(HIGH_POWER)));
  } else {
    low = __byte_perm(word, __float_as_uint(LOW_POWER), 0x7404 + slot % 2 * 0x20);
    high = __byte_perm(word, __float_as_uint(HIGH_POWER), 0x7414 + slot % 2 * 0x20);
  }
  return pair(fmaf(__uint_as_float(low), scale.factor, scale.low), fmaf(__uint_as_float(high), scale.factor, scale.high));
}

INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

extern "C" __global__ void __launch_bounds__(WARPS * 32 + 128, 1)
#if SPLIT > 1
__cluster_dims__(SPLIT)
#endif
kernel(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap words, const f32* scales, u16* out,
       u32 rows, u32 order) {
  const u32 stages = shared_memory(), full = stages + STAGES * STAGE_BYTES, empty = full + 8 * STAGES;
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, slot = lane % 4;
  const u32 rank = blockIdx.x % SPLIT, down = (rows + HEIGHT - 1) / HEIGHT;
  const u32 top = blockIdx.x / SPLIT % down * HEIGHT, left = blockIdx.x / SPLIT / down * 128;
  const u32 first = rank * STEPS / SPLIT, count = (rank + 1) * STEPS / SPLIT - first;
  if (threadIdx.x == 0) {
    prefetch(x), prefetch(words);
    for (u32 i = 0; i < STAGES; i++) make_barrier(full + 8 * i, 3), make_barrier(empty + 8 * i, 256);
  }
  share_barriers<1>();

  if (warp >= WARPS) {
    if (HEIGHT == 256) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    // A warp for each operand. Weights that the kernels ahead do not write come while those still run.
    const u32 operand = warp - WARPS, scale_bytes = min(128, COLUMNS - left) * 4;
    await_predecessor(order == INDEPENDENT || (order == SETTLED && operand == 1));
    Ring<STAGES> stage;
#pragma unroll 1
    for (u32 step = first; step < first + count && lane == 0 && operand < 3; step++, stage.advance()) {
      const u32 to = stages + stage.at * STAGE_BYTES, barrier = full + 8 * stage.at;
      wait_for(empty + 8 * stage.at, stage.phase ^ 1);
      expect_bytes(barrier, operand == 0 ? X_BYTES : operand == 1 ? 4 * STRIP_BYTES : HALVES * scale_bytes);
      if (operand == 0) load_rows(to, x, barrier, step * DEPTH, top);
      if (operand == 1)
        asm volatile(BULK_COPY("3d.shared::cluster.global", " [%0], [%1, {%3, %4, %5}], [%2];")
                     :: "r"(to + X_BYTES), "l"(&words), "r"(barrier), "r"(0), "r"(step * WORD_ROWS), "r"(left / 32) : "memory");
      for (u32 h = 0; h < HALVES && operand == 2; h++)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     :: "r"(to + SCALES_AT + h * 512), "l"(scales + min(step * DEPTH + h * 32, INNER - 1) / GROUP * COLUMNS + left),
                        "r"(scale_bytes), "r"(barrier) : "memory");
    }
    __syncwarp();
    if (SPLIT * PHASES > 1) meet_cluster(), meet_cluster();
    finish_in_order(order == INDEPENDENT);
    return;
  }

  if (HEIGHT == 256) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  await_predecessor(order == INDEPENDENT);
  // A thread's two rows of wgmma's are neighbouring columns.
  const u32 phase = warp / 8, column = warp % 8 * 16 + lane / 4 * 2;
  const u32 own = X_BYTES + column / 32 * STRIP_BYTES, across = column % 32 * 4;
  f32 sums[HEIGHT / 2] = {};
#pragma unroll 1
  for (u32 turn = phase; turn < count; turn += PHASES) {
    const u32 from = stages + turn % STAGES * STAGE_BYTES;
    wait_for(full + turn % STAGES * 8, turn / STAGES % 2);
    Scale scale[HALVES][2];
    for (u32 h = 0; h < HALVES; h++) {
      const auto both = at_shared<Lanes<f32, 2>>(from + SCALES_AT + h * 512 + column * 4);
      scale[h][0] = both.at[0], scale[h][1] = both.at[1];
    }
    u32 a[16];
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      const u32 row = BITS == 4 ? i : 2 * i + slot / 2;
      const auto both = at_shared<Lanes<u32, 2>>(from + own + row * 128 + (across ^ row % 8 * 16));
      for (u32 c = 0; c < 2; c++) a[2 * i + c] = unpack(both.at[c], slot, scale[i / 4 % HALVES][c]);
    }
    hold(sums);
#pragma unroll
    for (u32 i = 0; i < 16; i++) asm volatile("" : "+r"(a[i]) :: "memory");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (u32 q = 0; q < 4; q++) WGMMA(sums, (a + 4 * q), operand(from, q, false), 1u);
    await_products(sums);
    // Each lane has read the stage itself, so each frees it.
    arrive(empty + turn % STAGES * 8);
  }

  // Each four sums are two rows of two columns.
  const auto store = [&](u32 four, const f32* sum) {
    for (u32 r = 0; r < 2; r++) {
      const u32 row = top + four * 8 + slot * 2 + r;
      if (row < rows && left + column < COLUMNS) *(u32*)(out + row * COLUMNS + left + column) = pair(sum[r], sum[r + 2]);
    }
  };
#if SPLIT * PHASES > 1
  // The stages now hold each phase's sums.
  const u32 mine = stages + threadIdx.x % 256 * 16;
  asm volatile("bar.sync 1, %0;" :: "n"(WARPS * 32) : "memory");
#pragma unroll
  for (u32 i = 0; i < HEIGHT / 2; i += 4)
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" :: "r"(mine + phase * HEIGHT * 512 + i * 1024),
                 "f"(sums[i]), "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3]) : "memory");
  meet_cluster();
#pragma unroll 2
  for (u32 four = rank * PHASES + phase; four < HEIGHT / 8; four += SPLIT * PHASES) {
    f32 parts[SPLIT * PHASES][4];
#pragma unroll
    for (u32 p = 0; p < SPLIT * PHASES; p++)
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(parts[p][0]), "=f"(parts[p][1]), "=f"(parts[p][2]), "=f"(parts[p][3])
                   : "r"(in_block(mine + p % PHASES * HEIGHT * 512 + four * 4096, p / PHASES)) : "memory");
#pragma unroll
    for (u32 i = 4; i < 4 * SPLIT * PHASES; i++) parts[0][i % 4] += parts[i / 4][i % 4];
    store(four, parts[0]);
  }
  meet_cluster();
#else
#pragma unroll
  for (u32 i = 0; i < HEIGHT / 2; i += 4) store(i / 4, sums + i);
#endif
}
