// Adds a block's output to the residual stream, and normalizes the sum for the next product. There is a
// thread block for each token, which holds its row in registers.
//
// `update` is null if there is nothing to add. If there is a `post_gain`, the update is normalized before
// it is added, as in Gemma.

constexpr int PER_THREAD = (HIDDEN + THREADS * VECTOR - 1) / (THREADS * VECTOR);

// Calls `visit` with each of this thread's vectors and its first column.
template <class Visit>
__device__ void for_each(Vector (&own)[PER_THREAD], Visit visit) {
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    const int column = (i * THREADS + threadIdx.x) * VECTOR;
    if (column < HIDDEN) visit(own[i], column);
  }
}

__device__ void rms_norm(Vector (&own)[PER_THREAD], const Half* gain) {
  float squares = 0;
  for_each(own, [&](Vector& x, int) { squares += x.sum_of_squares(); });
  const float mean_square = block_sum<THREADS>(squares) / HIDDEN + EPSILON;
  for_each(own, [&](Vector& x, int column) { x.normalize(mean_square, gain + column); });
}

extern "C" __global__ __launch_bounds__(THREADS) void add_and_norm(
    const Half* update, const Half* bias, const Half* post_gain, Half* stream, const Half* gain, Half* normed) {
  const long long row = (long long)blockIdx.x * HIDDEN;
  Vector own[PER_THREAD];
  if (update) {
    for_each(own, [&](Vector& x, int column) { x = load_with_bias(update + row, bias, column); });
    if (post_gain) rms_norm(own, post_gain);
    for_each(own, [&](Vector& x, int column) { x.add(Vector::load(stream + row + column)); });
    for_each(own, [&](Vector& x, int column) { x.store(stream + row + column); });
  } else {
    for_each(own, [&](Vector& x, int column) { x = Vector::load(stream + row + column); });
  }
  rms_norm(own, gain);
  for_each(own, [&](Vector& x, int column) { x.store(normed + row + column); });
}
