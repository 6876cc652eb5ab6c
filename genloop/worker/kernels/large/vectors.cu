// The kernels between a large step's products are bound by memory. They reach its full bandwidth only
// if a thread moves 16 bytes at a time, so each thread works on eight neighbouring channels.

constexpr int THREADS = 256;
constexpr int VECTOR = 8;

struct Vector {
  float at[VECTOR];

  __device__ static Vector load(const Half* address) {
    const uint4 bits = *(const uint4*)address;
    const Pair pairs[] = {bits.x, bits.y, bits.z, bits.w};
    Vector vector;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) vector.at[i] = widen(Half(pairs[i / 2] >> (i % 2 * 16)));
    return vector;
  }

  __device__ void store(Half* address) const {
    *(uint4*)address = {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])};
  }

  __device__ void add(const Vector& other) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) at[i] += other.at[i];
  }

  __device__ float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sum += at[i] * at[i];
    return sum;
  }

  // An RMS norm, given the mean square of the whole row plus epsilon.
  __device__ void normalize(float mean_square, const Half* gain) {
    const Vector gains = load(gain);
    const float scale = rsqrtf(mean_square);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) at[i] *= scale * gains.at[i];
  }
};

// Part of a product's row, with the bias that cuBLAS left out. `bias` may be null.
__device__ Vector load_with_bias(const Half* row, const Half* bias, int column) {
  Vector vector = Vector::load(row + column);
  if (bias) vector.add(Vector::load(bias + column));
  return vector;
}
