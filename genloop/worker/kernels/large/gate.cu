// SwiGLU or GeGLU. A row of the input has `width` gates and then as many values. The grid's x is the token.

extern "C" __global__ __launch_bounds__(THREADS) void gate(
    const Half* gates_and_values, const Half* bias, int width, int is_gelu, Half* gated) {
  const long long token = blockIdx.x;
  const int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  if (column >= width) return;
  const Half* row = gates_and_values + token * 2 * width;
  const Vector gates = load_with_bias(row, bias, column);
  Vector values = load_with_bias(row, bias, width + column);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) values.at[i] *= is_gelu ? activate<true>(gates.at[i]) : activate<false>(gates.at[i]);
  values.store(gated + token * width + column);
}
