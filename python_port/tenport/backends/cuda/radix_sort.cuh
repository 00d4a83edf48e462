// One pass of a radix sort, by the byte at `shift`. Each row is cut into tiles, one to a block.
//
// With COUNTS, it counts each tile's digits, into [row][digit][tile]. Without, it takes the running
// sums of those along each row, and moves every key to its place, keeping the order of equal digits.
// Its entry of `order` goes with it. That starts as its position, unless it HAS_VALUES.
constexpr int DIGITS = 256, THREADS = DIGITS, WARPS = THREADS / 32, ITEMS = TILE / THREADS;

INLINE u32 digit_of(KEY key, int shift) { return (key ^ SIGN) >> shift & DIGITS - 1; }

#if COUNTS
extern "C" __global__ void __launch_bounds__(THREADS)
kernel(const KEY* keys, u32* counts, u32 size, u32 tiles, int shift, bool independent) {
  __shared__ u32 found[DIGITS];
  const u64 row = blockIdx.x / tiles;
  const u32 tile = blockIdx.x % tiles;
  const int length = min(TILE, size - tile * TILE);
  found[threadIdx.x] = 0;
  __syncthreads();
  await_predecessor(independent);
  keys += row * size + tile * TILE;
  KEY mine[ITEMS];
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < ITEMS; i++, at += THREADS) mine[i] = at < length ? keys[at] : 0;
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < ITEMS; i++, at += THREADS)
    if (at < length) atomicAdd(found + digit_of(mine[i], shift), 1);
  __syncthreads();
  counts[(row * DIGITS + threadIdx.x) * tiles + tile] = found[threadIdx.x];
}
#else
// The lanes of the warp that have this digit.
INLINE u32 peers_of(u32 digit) {
  u32 peers = ~0u;
#pragma unroll
  for (int bit = 1; bit < DIGITS; bit *= 2) {
    u32 set = __ballot_sync(~0u, digit & bit);
    peers &= digit & bit ? set : ~set;
  }
  return peers;
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
kernel(const KEY* keys, const u32* order, const u32* sums, KEY* new_keys, u32* new_order, u32 size,
       u32 tiles, int shift, bool independent) {
  // The tile is sorted here first, so that it is written out in runs.
  __shared__ KEY tile_keys[TILE];
  __shared__ u32 tile_order[TILE], starts[WARPS][DIGITS], moves[DIGITS], warp_totals[WARPS];
  const u64 row = blockIdx.x / tiles, base = row * size;
  const u32 tile = blockIdx.x % tiles, first = tile * TILE;
  const int length = min(TILE, size - first), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int own = warp * 32 * ITEMS + lane;
  for (int digit = lane; digit < DIGITS; digit += 32) starts[warp][digit] = 0;
  __syncwarp();
  await_predecessor(independent);

  // What pads the last tile has the largest digit and comes last, so it stays last.
  KEY mine[ITEMS];
#pragma unroll
  for (int i = 0, at = own; i < ITEMS; i++, at += 32)
    mine[i] = at < length ? keys[base + first + at] : (KEY)~SIGN;
  const u64 cell = (u64)threadIdx.x * tiles + tile;
  const u32 target = cell ? sums[row * DIGITS * tiles + cell - 1] : 0;

  // Each key's rank among those of its warp with its digit.
  u32 ranks[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const u32 digit = digit_of(mine[i], shift), peers = peers_of(digit);
    ranks[i] = starts[warp][digit] + __popc(peers & (1u << lane) - 1);
    __syncwarp();
    if (peers >> lane == 1) starts[warp][digit] = ranks[i] + 1;
    __syncwarp();
  }
  __syncthreads();

  // Each thread takes a digit, and finds where each warp's keys with it start in the tile.
  u32 count = 0;
  for (int w = 0; w < WARPS; w++) count += starts[w][threadIdx.x];
  u32 start = count;
  for (int reach = 1; reach < 32; reach *= 2) {
    u32 earlier = __shfl_up_sync(~0u, start, reach);
    if (lane >= reach) start += earlier;
  }
  if (lane == 31) warp_totals[warp] = start;
  __syncthreads();
  start -= count;
  for (int w = 0; w < warp; w++) start += warp_totals[w];
  moves[threadIdx.x] = target - start;
  for (int w = 0; w < WARPS; w++) {
    count = starts[w][threadIdx.x];
    starts[w][threadIdx.x] = start;
    start += count;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    ranks[i] += starts[warp][digit_of(mine[i], shift)];
    tile_keys[ranks[i]] = mine[i];
  }
#pragma unroll
  for (int i = 0, at = own; i < ITEMS; i++, at += 32)
    tile_order[ranks[i]] = (shift || HAS_VALUES) && at < length ? order[base + first + at] : first + at;
  __syncthreads();

#pragma unroll
  for (int i = 0, at = threadIdx.x; i < ITEMS; i++, at += THREADS) {
    if (at >= length) break;
    const KEY key = tile_keys[at];
    const u64 to = base + opaque(moves[digit_of(key, shift)] + at);
    if (shift < 8 * KEY_BYTES - 8) new_keys[to] = key;
    new_order[to] = tile_order[at];
  }
}
#endif
