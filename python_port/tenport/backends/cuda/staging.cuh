// Copies into shared memory, which from Ampere on run while the block computes.

// 16 bytes, or zeros. They have come once the block has called `await_copies`.
INLINE void copy_soon(void* to, const void* from, bool is_real) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((u32)__cvta_generic_to_shared(to)), "l"(from), "r"(is_real ? 16 : 0) : "memory");
#else
  *(Lanes<u32, 4>*)to = is_real ? *(const Lanes<u32, 4>*)from : Lanes<u32, 4>{};
#endif
}

INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}
