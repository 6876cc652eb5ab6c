// Rounding, sums across threads, and the MLP's activations.

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

__device__ Half narrow(float value) { return pack(value, 0); }

// The sum over each group of `LANES` neighbouring lanes.
template <int LANES = WARP>
__device__ float lane_sum(float value) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

template <int BLOCK_THREADS>
__device__ float block_sum(float value) {
  __shared__ float warp_sums[BLOCK_THREADS / WARP];
  value = lane_sum(value);
  __syncthreads();  // An earlier sum may still be being read.
  if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = value;
  __syncthreads();
  float total = 0;
  for (float sum : warp_sums) total += sum;
  return total;
}

// SiLU, or GELU's tanh form. Both are x times a sigmoid.
template <bool IS_GELU>
__device__ float activate(float x) {
  return x / (1 + __expf(IS_GELU ? -1.5957691f * (x + 0.044715f * x * x * x) : -x));
}
