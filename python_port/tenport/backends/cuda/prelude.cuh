// Shared by every generated kernel. It includes no headers, which keeps compiling fast.
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
// Half types are bits in memory, and f32 in registers.
typedef u16 f16;
typedef u16 bf16;

#define INLINE __device__ __forceinline__

template <class T, int N> struct alignas(sizeof(T) * N) Lanes { T at[N]; };

// A kernel may be started before the one ahead of it has ended, and touches no memory until then.
// One that is independent goes ahead, and waits only at its end, so that kernels still end in order.
// One that is settled may read its second operand meanwhile. To the others, that is `false`.
constexpr u32 INDEPENDENT = 1, SETTLED = 256;
INLINE void await_predecessor(bool independent) {
#if __CUDA_ARCH__ >= 900
  if (!independent) asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
INLINE void finish_in_order(bool independent) {
#if __CUDA_ARCH__ >= 900
  if (independent && blockIdx.x == gridDim.x - 1) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// NVRTC 13.0 may widen `-x` to 64 bits by itself in the address for `c - x`, and so read 16 GiB away.
// It cannot see into this.
INLINE u32 opaque(u32 x) { asm("" : "+r"(x)); return x; }
INLINE u64 opaque(u64 x) { return x; }

// (word & mask) ^ flip, in one instruction. The compiler would take two.
template <u32 MASK, u32 FLIP> INLINE u32 masked(u32 word) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "n"(MASK), "n"(FLIP));
  return word;
}

// For what is read once. It leaves the L1 cache to the rest.
INLINE Lanes<u32, 4> streamed(const Lanes<u32, 4>* from) {
  Lanes<u32, 4> to;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3]) : "l"(from));
  return to;
}

INLINE f32 from_bf16(u16 x) { return __uint_as_float((u32)x << 16); }
INLINE u16 to_bf16(f32 x) { return __float_as_uint(x) >> 16; }
INLINE f32 round_bf16(f32 x) {
  u32 bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
#else
  bits = x != x ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
#endif
  return __uint_as_float(bits);
}
INLINE f32 from_f16(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE u16 to_f16(f32 x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE f32 round_f16(f32 x) { return from_f16(to_f16(x)); }

template <class To, class From> INLINE To bits_as(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

template <class T> INLINE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE f32 larger(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE f32 smaller(f32 a, f32 b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif

template <class T, class F> INLINE T saturate(F x, T low, T high) {
  return x != x ? (T)0 : x <= (F)low ? low : x >= (F)high ? high : (T)x;
}

INLINE u64 power(u64 base, u64 exponent) {
  u64 result = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}

// Within 2 units in the last place, and with no branch for a warp to diverge on.
INLINE f32 logistic(f32 x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
INLINE f64 logistic(f64 x) { return 1.0 / (1.0 + exp(-x)); }

// erf(x) = 1 - 2^(x p(x)), a minimax fit, good to 3e-7 in absolute terms and to 5e-8 past 2.
// It takes a third of the instructions of erff, and serves only where 1 is added, as in GELU.
INLINE f32 erf_beside_one(f32 x) {
  f32 t = smaller(fabsf(x), 4.0f), p = 5.71107776e-05f, tail;
  p = fmaf(p, t, -0.000181924013f);
  p = fmaf(p, t, -0.00297928276f);
  p = fmaf(p, t, 0.0302172974f);
  p = fmaf(p, t, -0.149375111f);
  p = fmaf(p, t, -0.918233335f);
  p = fmaf(p, t, -1.62792063f);
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(tail) : "f"(p * t));
  return copysignf(1.0f - tail, x);
}

INLINE f32 gelu_slope(f32 x) {
  f32 bell;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(bell) : "f"(x * x * -0.72134752f));
  return fmaf(x * bell, 0.39894228f, fmaf(erf_beside_one(x * 0.70710678f), 0.5f, 0.5f));
}

// GELU for a result in bf16. The normal tail is 2^(t p(t) - 1), good to 1 part in 1,400 up to 4.
INLINE f32 gelu_for_bf16(f32 x) {
  const f32 t = fminf(fabsf(x), 16.0f);
  f32 p = fmaf(-0.000299983879f, t, 0.00569306093f), tail;
  p = fmaf(p, t, -0.0480160792f);
  p = fmaf(p, t, -0.464031984f);
  p = fmaf(p, t, -1.14953338f);
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(tail) : "f"(fmaf(p, t, -1.0f)));
  return fmaf(-t, tail, fmaf(0.5f, fabsf(x), 0.5f * x));
}

template <class T> INLINE T checked(u8 ok, T value, T safe, volatile s64* record) {
  if (ok) return value;
  // In a loop, the first failure is the one to report.
  if (record[0]) return safe;
  record[1] = (s64)value;
  record[0] = 1;
  return safe;
}
