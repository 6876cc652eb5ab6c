// The PTX instructions that the kernels use. No header is included, so NVRTC alone compiles them.
//
// A Half is an fp16 or a bf16 number, as the macro BF16 says. A Pair holds two, the first in its low
// bits.

using u32 = unsigned int;
using Half = unsigned short;
using Pair = unsigned int;

#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

__device__ float widen(Half half) {
#if BF16
  return __uint_as_float(u32(half) << 16);
#else
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
#endif
}

__device__ Pair pack(float first, float second) {
  Pair pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ Half to_fp16(float value) {
  Half half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

__device__ Pair multiply_add(Pair a, Pair b, Pair c) {
  Pair result;
  asm("fma.rn." HALF "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (bits & mask) ^ flips in one instruction. With two constants, the compiler would use two.
__device__ u32 mask_and_flip(u32 bits, u32 mask, u32 flips) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
  return result;
}

// The bytes `first` and `first + 2` of a word, each widened to 16 bits by copies of its sign.
__device__ Pair widen_signed_bytes(u32 word, int first) {
  Pair result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(first ? 0xb391 : 0xa280));
  return result;
}

// The tensor cores' sums += A * B, for a 16 x 16 A and a 16 x 8 B that a warp holds between its lanes.
// With g = lane / 4 and t = lane % 4, a lane has:
//   a0, a1: columns 2t and 2t + 1 of A's rows g and g + 8;  a2, a3: the same, 8 columns on
//   b0:     rows 2t and 2t + 1 of B's column g;             b1:     the same, 8 rows on
//   sums:   columns 2t and 2t + 1 of row g, and then of row g + 8
__device__ void mma(float (&sums)[4], Pair a0, Pair a1, Pair a2, Pair a3, Pair b0, Pair b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Loads 16 bytes that no running kernel writes, and keeps them out of the L1 cache.
__device__ uint4 load_once(const void* address) {
  uint4 bits;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(address));
  return bits;
}

// From Hopper on, a kernel may start while those before it still run (programmatic dependent launch).
// Until it has waited, it must write nothing, and read only what this step does not change.
__device__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
