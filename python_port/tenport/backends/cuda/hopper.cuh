// Hopper's barriers in shared memory, its copy engine (TMA) and its warpgroup product (wgmma).
// Shared memory is addressed by u32. A tile's rows are 128 bytes long, and swizzled.
struct alignas(64) TensorMap { u64 opaque[16]; };
constexpr u32 DEPTH = 64, BOX_BYTES = DEPTH * 128;

INLINE u32 shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return __cvta_generic_to_shared(memory);
}
// The same place in another block of the cluster.
INLINE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

INLINE void make_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}
// Every thread of the cluster calls it, once its barriers are made.
template <int BLOCKS> INLINE void share_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (BLOCKS > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}
INLINE void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}
INLINE void wait_for(u32 barrier, u32 phase) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               " @!done bra again; }" :: "r"(barrier), "r"(phase) : "memory");
}

// A place in a ring of buffers.
template <u32 SIZE> struct Ring {
  u32 at = 0, phase = 0;
  INLINE void advance() { if (++at == SIZE) at = 0, phase ^= 1; }
};

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }
// The copy engine could do this too, but its operands would wait behind it.
INLINE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

#define BULK_COPY(kind, more) "cp.async.bulk.tensor." kind ".mbarrier::complete_tx::bytes" more
INLINE void load_rows(u32 to, const TensorMap& map, u32 barrier, u32 k, u32 row) {
  asm volatile(BULK_COPY("2d.shared::cluster.global", " [%0], [%1, {%3, %4}], [%2];")
               :: "r"(to), "l"(&map), "r"(barrier), "r"(k), "r"(row) : "memory");
}

#ifdef ACROSS
// 64 by 64 weights of one tap.
INLINE void load_weights(u32 to, const TensorMap& map, u32 barrier, u32 k, u32 tap, u32 column) {
  const u32 x = ACROSS ? column : k, y = ACROSS ? k : tap, z = ACROSS ? tap : column;
  asm volatile(BULK_COPY("3d.shared::cluster.global", " [%0], [%1, {%3, %4, %5}], [%2];")
               :: "r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z) : "memory");
}
#endif

// How wgmma finds 16 of a tile's 64 steps along the inner axis. In a tile that lies `across`, a
// row holds one step of 64 columns. In any other, it holds all the steps of one.
INLINE u64 operand(u32 tile, u32 quarter, bool across) {
  const u32 first = (across ? BOX_BYTES : 16) >> 4 << 16 | (tile & 0x3ffff) >> 4;
  return (u64)(1 << 30 | 1024 >> 4) << 32 | first + quarter * (across ? 128 : 2);
}

// Keeps the compiler from moving the sums' other uses past this point.
template <int N> INLINE void hold(f32 (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i]) :: "memory");
}
template <int N> INLINE void await_products(f32 (&sums)[N]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  hold(sums);
}

#ifndef IN_REGISTERS
// Adds the product of two tiles to the sums, or starts them with it, and waits.
template <int N> INLINE void multiply_tiles(f32 (&sums)[N], u32 a, bool a_across, u32 b, bool b_across, bool adds) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (u32 quarter = 0; quarter < 4; quarter++)
    WGMMA(sums, operand(a, quarter, a_across), operand(b, quarter, b_across), (u32)(adds || quarter));
  await_products(sums);
}
#endif

template <class T> INLINE const T& at_shared(u32 address) { return *(const T*)__cvta_shared_to_generic(address); }
