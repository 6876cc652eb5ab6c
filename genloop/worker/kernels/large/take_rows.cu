// Copies the chosen rows of a table, with a block for each. It looks up the embeddings, and picks the
// tokens whose logits are wanted. `scale` may be null.

extern "C" __global__ __launch_bounds__(THREADS) void take_rows(
    const Half* table, int rows, int width, const int* chosen, const Half* scale, Half* taken) {
  // Any client can call the step model, so a token id may be anything.
  const long long row = min(max(chosen[blockIdx.x], 0), rows - 1);
  const float factor = scale ? widen(*scale) : 1;
  for (int column = threadIdx.x * VECTOR; column < width; column += THREADS * VECTOR) {
    Vector vector = Vector::load(table + row * width + column);
#pragma unroll
    for (float& value : vector.at) value *= factor;
    vector.store(taken + (long long)blockIdx.x * width + column);
  }
}
