// A product or a convolution with an epilogue, in tiles of 128 rows by WIDTH columns. Each block
// takes many tiles. Two warpgroups multiply and leave the tile in shared memory, FINISHERS warps
// run the epilogue on it while the next tile is multiplied, and the last warp copies operands in.
constexpr u32 HEIGHT = 128, A_BYTES = HEIGHT * 128, STAGE_BYTES = A_BYTES + WIDTH * 128;
constexpr u32 TILE_BYTES = HEIGHT * WIDTH * 2, STEPS = (INNER + DEPTH - 1) / DEPTH;
constexpr u32 TILES_ACROSS = (COLUMNS + WIDTH - 1) / WIDTH;
// The tiles in flight keep to a band of rows, so that their operands stay in the L2 cache.
constexpr u32 BAND = 16;

struct Tile {
  u32 top, left, memory, barrier, phase;

  INLINE Tile(u32 number, u32 down) {
    const u32 first = number / (BAND * TILES_ACROSS) * BAND, rest = number % (BAND * TILES_ACROSS);
    const u32 height = min(BAND, down - first);
    top = (first + rest % height) * HEIGHT;
    left = rest / height * WIDTH;
  }
  INLINE u32 place(u32 row, u32 column) const { return memory + row * WIDTH * 2 + (column * 2 ^ row % 8 * 16); }
  INLINE void wait() const { wait_for(barrier, phase); }
  template <int N> INLINE Lanes<f32, N> read(u32 row, u32 column) const {
    const Lanes<u16, N> halves = at_shared<Lanes<u16, N>>(place(row, column - left));
    Lanes<f32, N> values;
    for (int i = 0; i < N; i++) values.at[i] = WIDEN(halves.at[i]);
    return values;
  }
};

INLINE void meet_finishers() { asm volatile("bar.sync 1, %0;" :: "n"(FINISHERS * 32) : "memory"); }

extern "C" __global__ void __launch_bounds__((9 + FINISHERS) * 32, 1)
kernel(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, OPERANDS, u32 rows, u32 order) {
  const u32 stages = shared_memory(), results = stages + STAGES * STAGE_BYTES;
  const u32 full = results + RESULTS * TILE_BYTES, empty = full + 8 * STAGES;
  const u32 staged = empty + 8 * STAGES, drained = staged + 8 * RESULTS;
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 down = (rows + HEIGHT - 1) / HEIGHT, tiles = down * TILES_ACROSS;
  if (threadIdx.x == 0) {
    prefetch(a), prefetch(b);
    for (u32 i = 0; i < STAGES; i++) make_barrier(full + 8 * i, 1), make_barrier(empty + 8 * i, 8);
    for (u32 i = 0; i < RESULTS; i++) make_barrier(staged + 8 * i, 8), make_barrier(drained + 8 * i, FINISHERS);
  }
  share_barriers<1>();
  await_predecessor(order == INDEPENDENT);
  Ring<STAGES> stage;
  Ring<RESULTS> result;
#define EACH_TILE for (u32 number = blockIdx.x; number < tiles; number += gridDim.x)

  if (warp < 8) {
    f32 sums[WIDTH / 2];
    EACH_TILE {
#pragma unroll 1
      for (u32 step = 0; step < TAPS * STEPS; step++, stage.advance()) {
        const u32 from = stages + stage.at * STAGE_BYTES;
        wait_for(full + 8 * stage.at, stage.phase);
        multiply_tiles(sums, from + warp / 4 * BOX_BYTES, false, from + A_BYTES, ACROSS, step);
        if (lane == 0) arrive(empty + 8 * stage.at);
      }
      wait_for(drained + 8 * result.at, result.phase ^ 1);
      const u32 line = results + result.at * TILE_BYTES + (warp * 16 + lane % 16) * WIDTH * 2;
#pragma unroll
      for (u32 i = 0; i < WIDTH / 2; i += 8)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :: "r"(line + i / 32 * 128 + ((i % 32 / 4 + lane / 16 ^ lane % 8) * 16)),
                        "r"(pair(sums[i], sums[i + 1])), "r"(pair(sums[i + 2], sums[i + 3])),
                        "r"(pair(sums[i + 4], sums[i + 5])), "r"(pair(sums[i + 6], sums[i + 7])) : "memory");
      __syncwarp();
      if (lane == 0) arrive(staged + 8 * result.at);
      result.advance();
    }
  } else if (warp < 8 + FINISHERS) {
    const u32 first = (threadIdx.x - 256) / (WIDTH / 8), vector = (threadIdx.x - 256) % (WIDTH / 8);
    EACH_TILE {
      Tile tile(number, down);
      tile.memory = results + result.at * TILE_BYTES, tile.barrier = staged + 8 * result.at, tile.phase = result.phase;
      const bool has_part = first < STRIDE && tile.left + vector * 8 < COLUMNS;
#if SUMS
      f32 totals[8] = {};
      if (has_part) epilogue(ARGUMENTS, tile, tile.left / 8 + vector, first, HEIGHT, totals);
      tile.wait();
      // Once the tile has been read, its memory holds each thread's totals.
      meet_finishers();
#pragma unroll
      for (u32 i = 0; i < 8 && has_part; i += 4)
        asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" :: "r"(tile.memory + (first * WIDTH + vector * 8 + i) * 4),
                     "f"(totals[i]), "f"(totals[i + 1]), "f"(totals[i + 2]), "f"(totals[i + 3]) : "memory");
      meet_finishers();
      for (u32 at = threadIdx.x - 256; at < min(WIDTH, COLUMNS - tile.left); at += FINISHERS * 32) {
        f32 sum = 0;
#pragma unroll
        for (u32 row = 0; row < STRIDE; row++) sum += at_shared<f32>(tile.memory + (row * WIDTH + at) * 4);
        STORE_SUM(tile.top / HEIGHT * COLUMNS + tile.left + at, sum);
      }
#else
      if (has_part) epilogue(ARGUMENTS, tile, tile.left / 8 + vector, first, min(HEIGHT, rows - tile.top));
      tile.wait();
#endif
      __syncwarp();
      if (lane == 0) arrive(drained + 8 * result.at);
      result.advance();
    }
  } else {
    EACH_TILE {
      const Tile tile(number, down);
      if (lane == 0) {
#if CONVOLVES
        const u32 image = tile.top / (OUT_HEIGHT * OUT_WIDTH);
        const int y = tile.top / OUT_WIDTH % OUT_HEIGHT * STRIDE_Y - PAD_Y, x = tile.top % OUT_WIDTH * STRIDE_X - PAD_X;
#endif
#pragma unroll 1
        for (u32 step = 0; step < TAPS * STEPS; step++, stage.advance()) {
          const u32 tap = TAPS > 1 ? step / STEPS : 0, k = (step - tap * STEPS) * DEPTH;
          const u32 to = stages + stage.at * STAGE_BYTES, barrier = full + 8 * stage.at;
          wait_for(empty + 8 * stage.at, stage.phase ^ 1);
          expect_bytes(barrier, STAGE_BYTES);
#if CONVOLVES
          asm volatile(BULK_COPY("4d.shared::cluster.global.im2col", " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};")
                       :: "r"(to), "l"(&a), "r"(barrier), "r"(k), "r"(x), "r"(y), "r"(image),
                          "h"((u16)(tap % TAPS_X * GAP_X)), "h"((u16)(tap / TAPS_X * GAP_Y)) : "memory");
#else
          load_rows(to, a, barrier, k, tile.top);
#endif
#pragma unroll
          for (u32 box = 0; box < WIDTH / 64; box++)
            load_weights(to + A_BYTES + box * BOX_BYTES, b, barrier, k, tap, tile.left + box * 64);
        }
      }
      __syncwarp();
      for (u32 line = lane; line < HEIGHT * WIDTH / 64; line += 32) {
        const u32 row = tile.top + line / (WIDTH / 64), column = tile.left + line % (WIDTH / 64) * 64;
        if (row < rows && column < COLUMNS) prefetch_operands(ARGUMENTS, row * COLUMNS + column);
      }
    }
    finish_in_order(order == INDEPENDENT);
  }
}
