// The first half of a product's LoRA update: its input times the stacked A matrices of all adapters,
// with zeros in the ranks that are not the token's own. product.cu then applies the B matrices.
//
// A has few rows, so a block has only one tile of 16 and 8 tokens, and its warps share the columns.

constexpr int WARPS = 16;
constexpr int STEPS = (INPUTS + 31) / 32;
constexpr int DEPTH = 4;

// `own_ranks` has a row of RANK flags for each adapter. The input and the result are both staged.
extern "C" __global__ __launch_bounds__(WARPS * WARP) void lora(
    const Half* a, const bool* own_ranks, const uint4* input, int tokens, const Place* places, Half* result) {
  __shared__ float partial_sums[WARPS][8][20];
  let_next_kernel_start();
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
  const int first_rank = 16 * blockIdx.x, octet = blockIdx.y;
  uint4 weights[DEPTH][2];
  const auto load_weights = [&](int depth, int step) {
    const int column = 32 * step + 8 * t;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      weights[depth][half] = column < INPUTS ? load_once(a + (first_rank + 8 * half + g) * INPUTS + column) : uint4{};
  };
#pragma unroll
  for (int depth = 0; depth < DEPTH; ++depth) load_weights(depth, warp * DEPTH + depth);
  const int rank = first_rank + threadIdx.x % 16, token = 8 * octet + threadIdx.x / 16;
  const bool has_output = threadIdx.x < 128 && token < tokens;
  const bool is_own = has_output && own_ranks[places[token].adapter * RANK + rank];

  wait_for_earlier_kernels();
  float sums[4] = {};
  for (int first = warp * DEPTH; first < STEPS; first += WARPS * DEPTH) {
    uint4 inputs[DEPTH];
#pragma unroll
    for (int depth = 0; depth < DEPTH; ++depth)
      inputs[depth] = first + depth < STEPS ? input[((first + depth) * (TOKENS / 8) + octet) * WARP + lane] : uint4{};
#pragma unroll
    for (int depth = 0; depth < DEPTH; ++depth) {
      multiply_piece(sums, weights[depth][0], weights[depth][1], inputs[depth]);
      load_weights(depth, first + WARPS * DEPTH + depth);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) partial_sums[warp][2 * t + i % 2][g + i / 2 * 8] = sums[i];
  __syncthreads();
  if (!has_output) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < WARPS; ++i) sum += partial_sums[i][token % 8][rank % 16];
  Staged{result, 8}.store(token, rank, is_own ? sum : 0);
}
