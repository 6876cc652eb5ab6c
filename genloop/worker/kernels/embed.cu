// The first kernel of a step, with a block for each token. It starts the residual stream from the
// embedding, stages it for the first norm, and brings the tokens' places from the host.
//
// It does not let the next kernel start early, so all later ones may read the places before they wait.

constexpr int THREADS = 256;
constexpr int PER_THREAD = (HIDDEN + THREADS - 1) / THREADS;

extern "C" __global__ __launch_bounds__(THREADS) void embed(
    const int* ids, const int* host_places, int place_width, Place* places, const Half* embedding,
    const Half* embedding_scale, const Half* gain, float* stream, double* squares, Half* staged_values,
    int weights_per_load) {
  const int token = blockIdx.x;
  // Any client can call the step model, so an id may be anything.
  const int id = min(max(ids[token], 0), VOCABULARY - 1);
  const float factor = embedding_scale ? widen(*embedding_scale) : 1;
  float values[PER_THREAD], gains[PER_THREAD], own_squares = 0;
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    const int column = i * THREADS + threadIdx.x;
    values[i] = column < HIDDEN ? widen(embedding[(long long)id * HIDDEN + column]) * factor : 0;
    gains[i] = column < HIDDEN ? widen(gain[column]) : 0;
  }
  for (int i = threadIdx.x; i < place_width; i += THREADS)
    ((int*)&places[token])[i] = host_places[token * place_width + i];

#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) own_squares += values[i] * values[i];
  const float total = block_sum<THREADS>(own_squares);

  // Row 0 stands in for the norm before the first. Later kernels add to the rows after 1.
  for (int row = threadIdx.x; row <= NORMS; row += THREADS)
    squares[row * TOKENS + token] = row < 2 ? total : 0;
  const Staged staged{staged_values, weights_per_load};
  const float scale = staging_scale(total);
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    const int column = i * THREADS + threadIdx.x;
    if (column < HIDDEN) {
      stream[token * HIDDEN + column] = values[i];
      staged.store(token, column, values[i] * scale * gains[i]);
    }
  }
}
