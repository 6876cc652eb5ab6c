// A matrix times a few tokens, with whatever follows it in the layer. Reading the matrix is nearly all
// of a step's time, so this is built to keep the memory busy.
//
// The matrix is the tensor cores' A, in tiles of 16 rows, and 8 tokens are their B. It goes from memory
// straight to registers. A step is the 64 bytes of a row that four lanes load together.
//
// A block has ROW_WARPS x COLUMN_WARPS warps. A warp has TILES tiles, and takes turns with the other
// column warps at DEPTH steps of them. It loads its first turn before it waits for its input, so the
// memory stays busy while the kernel before this one finishes.

enum Ending {
  QKV,       // Norm, and store as floats.
  GATED,     // Norm, the activated gate times the value, and stage. A tile has 8 rows of each.
  RESIDUAL,  // Add to the residual stream, and stage that for the next norm.
  UPDATE,    // Store as floats, for post_norm.cu.
  LOGITS,    // Norm, and store as fp16.
};

constexpr int THREADS = WARP * ROW_WARPS * COLUMN_WARPS;
constexpr int STEP_COLUMNS = 4 * PER_LOAD;
constexpr int STEPS = (INPUTS + STEP_COLUMNS - 1) / STEP_COLUMNS;
constexpr int ROUND_STEPS = COLUMN_WARPS * DEPTH;
constexpr int OCTETS = TOKENS / 8;

constexpr int TILE_OUTPUTS = ENDING == GATED ? 8 : 16;
constexpr int BLOCK_OUTPUTS = ROW_WARPS * TILES * TILE_OUTPUTS;
constexpr int PADDED_ROWS = ROW_WARPS * TILES * 16 + 4;  // The 4 spreads a store over all banks.
// At the end, a thread has one output for every so many tokens.
constexpr int TOKEN_STRIDE = THREADS / BLOCK_OUTPUTS;
constexpr int OWN_TOKENS = (TOKENS + TOKEN_STRIDE - 1) / TOKEN_STRIDE;
static_assert(THREADS % BLOCK_OUTPUTS == 0, "a thread keeps to one output");

// The input is loaded this many loads ahead of its use, to cover the L2 cache's latency.
constexpr int TURN_LOADS = DEPTH * PIECES * OCTETS;
constexpr int AHEAD = TURN_LOADS < INPUTS_AHEAD ? TURN_LOADS : INPUTS_AHEAD;
static_assert(TURN_LOADS % AHEAD == 0, "the ring of loads is in the same place at every turn");

// With LoRA, the adapters' B matrices are RANK more columns, and lora.cu has made their input.
constexpr int LORA_TURNS = (RANK + 32 * COLUMN_WARPS - 1) / (32 * COLUMN_WARPS);

// GELU's tanh form is a sigmoid too.
// The matrix's row behind row g of the block's tile, or with `half` 1, behind row g + 8.
__device__ int matrix_row(int tile, int half, int g) {
  const int first = blockIdx.x * BLOCK_OUTPUTS + tile * TILE_OUTPUTS;
  if (ENDING == GATED) return min(first + g, OUTPUTS - 1) + half * OUTPUTS;
  return min(first + 8 * half + g, OUTPUTS - 1);
}

// `squares` is the row of the latest norm. `output` is the residual stream, for that ending.
extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void product(
    const unsigned char* weights, const void* scales, const unsigned char* zero_points, const Half* bias,
    const uint4* input, const Half* lora_b, const uint4* lora_input, int tokens, double* squares, void* output,
    const Place* places, const Half* next_gain, Half* staged_values, int next_weights_per_load) {
  extern __shared__ float shared[];
  const auto partial_sums = (float (*)[TOKENS][PADDED_ROWS])shared;  // One for each column warp.
  let_next_kernel_start();
  const int lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
  const int column_warp = threadIdx.x / WARP % COLUMN_WARPS;
  const int first_tile = threadIdx.x / WARP / COLUMN_WARPS * TILES;

  const Matrix matrix{weights, scales, zero_points};
  Packed packed[DEPTH][TILES][2];
  const auto column_of = [&](int step) { return step * STEP_COLUMNS + t * PER_LOAD; };
  const auto load_weights = [&](int depth, int step) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        packed[depth][tile][half] = Packed::load(matrix, matrix_row(first_tile + tile, half, g), column_of(step));
  };
#pragma unroll
  for (int depth = 0; depth < DEPTH; ++depth) load_weights(depth, column_warp * DEPTH + depth);

  uint4 lora_weights[LORA_TURNS + 1][TILES][2];
#pragma unroll
  for (int i = 0; i < LORA_TURNS * TILES * 2; ++i) {
    const int turn = i / 2 / TILES, tile = i / 2 % TILES, rank = 32 * (turn * COLUMN_WARPS + column_warp) + 8 * t;
    const Half* row = lora_b + matrix_row(first_tile + tile, i % 2, g) * RANK;
    lora_weights[turn][tile][i % 2] = rank < RANK ? load_once(row + rank) : uint4{};
  }

  // What the ending needs is loaded now too, so that the ending waits for nothing.
  const int own = threadIdx.x % BLOCK_OUTPUTS, first_token = threadIdx.x / BLOCK_OUTPUTS;
  const int out = blockIdx.x * BLOCK_OUTPUTS + own, safe_out = min(out, OUTPUTS - 1);
  const Half own_bias = bias ? bias[safe_out] : 0;
  const Half value_bias = bias && ENDING == GATED ? bias[OUTPUTS + safe_out] : 0;
  const Half gain = ENDING == RESIDUAL ? next_gain[safe_out] : 0;

  wait_for_earlier_kernels();
  float sums[TILES][OCTETS][4] = {};
#pragma unroll
  for (int i = 0; i < LORA_TURNS * OCTETS; ++i) {
    const int turn = i / OCTETS, octet = i % OCTETS, step = turn * COLUMN_WARPS + column_warp;
    const uint4 b = 32 * step < RANK ? lora_input[(step * OCTETS + octet) * WARP + lane] : uint4{};
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      multiply_piece(sums[tile][octet], lora_weights[turn][tile][0], lora_weights[turn][tile][1], b);
  }

  uint4 ring[AHEAD];
  const auto load_input = [&](int first_step, int index) {
    const bool exists = first_step + index / (PIECES * OCTETS) < STEPS && index % OCTETS * 8 + g < tokens;
    return exists ? input[(first_step * PIECES * OCTETS + index) * WARP + lane] : uint4{};
  };
#pragma unroll
  for (int index = 0; index < AHEAD; ++index) ring[index] = load_input(column_warp * DEPTH, index);

  struct Known {
    double squares, earlier_squares;
    float stream;
    int logit_row;
  };
  const auto load_known = [&](int token) {
    Known known{};
    if (token >= tokens) return known;
    known.squares = squares[token];
    if (ENDING != RESIDUAL) known.earlier_squares = squares[token - TOKENS];
    if (ENDING == RESIDUAL) known.stream = ((float*)output)[token * OUTPUTS + safe_out];
    if (ENDING == LOGITS) known.logit_row = places[token].logit_row;
    return known;
  };
  Known known[OWN_TOKENS];
  known[0] = load_known(first_token);

#pragma unroll 1
  for (int first_step = column_warp * DEPTH; first_step < STEPS; first_step += ROUND_STEPS) {
#pragma unroll
    for (int depth = 0; depth < DEPTH; ++depth) {
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) {
        uint4 a[TILES][2];
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
          for (int half = 0; half < 2; ++half)
            a[tile][half] = packed[depth][tile][half].unpack(piece, column_of(first_step + depth));
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
          const int index = (depth * PIECES + piece) * OCTETS + octet, later = index + AHEAD;
          const uint4 b = ring[index % AHEAD];
#pragma unroll
          for (int tile = 0; tile < TILES; ++tile) multiply_piece(sums[tile][octet], a[tile][0], a[tile][1], b);
          if (later < TURN_LOADS) ring[index % AHEAD] = load_input(first_step, later);
          else if (STEPS > ROUND_STEPS) ring[index % AHEAD] = load_input(first_step + ROUND_STEPS, later - TURN_LOADS);
        }
      }
      if (STEPS > ROUND_STEPS) load_weights(depth, first_step + ROUND_STEPS + depth);
    }
  }

#pragma unroll
  for (int i = 1; i < OWN_TOKENS; ++i) known[i] = load_known(first_token + i * TOKEN_STRIDE);
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = 8 * octet + 2 * t + i % 2, row = 16 * (first_tile + tile) + i / 2 * 8 + g;
        partial_sums[column_warp][token][row] = sums[tile][octet][i];
      }
  __syncthreads();

  const Staged staged{staged_values, next_weights_per_load};
  const int row = own / TILE_OUTPUTS * 16 + own % TILE_OUTPUTS;
#pragma unroll
  for (int i = 0; i < OWN_TOKENS; ++i) {
    const int token = first_token + i * TOKEN_STRIDE;
    const bool is_real = token < tokens && out < OUTPUTS;
    const auto total = [&](int row) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < COLUMN_WARPS; ++warp) sum += partial_sums[warp][token][row];
      return sum;
    };
    if (ENDING == RESIDUAL) {
      const float value = is_real ? known[i].stream + total(row) + widen(own_bias) : 0;
      const float tile_squares = lane_sum<16>(value * value);
      if (!is_real) continue;
      ((float*)output)[token * OUTPUTS + out] = value;
      staged.store(token, out, value * staging_scale(known[i].squares) * widen(gain));
      if (own % 16 == 0) atomicAdd(&squares[TOKENS + token], double(tile_squares));
    } else if (is_real) {
      const float scale = ENDING == UPDATE ? 1 : inverse_rms(known[i].squares) / staging_scale(known[i].earlier_squares);
      const float value = total(row) * scale + widen(own_bias);
      if (ENDING == QKV || ENDING == UPDATE) ((float*)output)[token * OUTPUTS + out] = value;
      if (ENDING == GATED) staged.store(token, out, activate<GELU>(value) * (total(row + 8) * scale + widen(value_bias)));
      if (ENDING == LOGITS && known[i].logit_row >= 0)
        ((Half*)output)[known[i].logit_row * OUTPUTS + out] = to_fp16(value);
    }
  }
}
