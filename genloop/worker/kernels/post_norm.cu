// For models that normalize a block's output before it joins the residual stream, as Gemma does. That
// needs all of the output, so it cannot be part of the product. There is a block for each token.

constexpr int THREADS = 512;
constexpr int PER_THREAD = (HIDDEN + THREADS - 1) / THREADS;

// `squares` is the row of the latest norm, and this fills the next.
extern "C" __global__ __launch_bounds__(THREADS) void post_norm(
    const float* update, const Half* gain, float* stream, double* squares, const Half* next_gain,
    Half* staged_values, int next_weights_per_load) {
  let_next_kernel_start();
  const int token = blockIdx.x;
  const auto column_of = [](int i) { return min(int(i * THREADS + threadIdx.x), HIDDEN - 1); };
  const auto is_real = [](int i) { return i * THREADS + threadIdx.x < HIDDEN; };
  float gains[PER_THREAD], next_gains[PER_THREAD];
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    gains[i] = widen(gain[column_of(i)]);
    next_gains[i] = widen(next_gain[column_of(i)]);
  }

  wait_for_earlier_kernels();
  const double earlier_squares = squares[token];
  float updates[PER_THREAD], values[PER_THREAD], update_squares = 0, stream_squares = 0;
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    updates[i] = is_real(i) ? update[token * HIDDEN + column_of(i)] : 0;
    values[i] = is_real(i) ? stream[token * HIDDEN + column_of(i)] : 0;
    update_squares += updates[i] * updates[i];
  }
  const float scale = inverse_rms(block_sum<THREADS>(update_squares));
  const Staged staged{staged_values, next_weights_per_load};
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    if (!is_real(i)) continue;
    const float value = values[i] + updates[i] * scale * gains[i];
    stream[token * HIDDEN + column_of(i)] = value;
    staged.store(token, column_of(i), value * staging_scale(earlier_squares) * next_gains[i]);
    stream_squares += value * value;
  }
  stream_squares = block_sum<THREADS>(stream_squares);
  if (threadIdx.x == 0) squares[TOKENS + token] = stream_squares;
}
