// Everything between the QKV product and attention, in one pass: the bias, the query and key norms, the
// rotary embedding, and the write to the paged cache.
//
// A row of `qkv` has the query heads, then the key heads, then the value heads. The grid's x is the
// token. Each head takes HEAD_LANES neighbouring lanes of one warp, which is a power of two, so the
// last few may be idle.

constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS;
constexpr int HALF_TURN = ROTARY_SIZE / 2;

// Channel c turns with channel c + HALF_TURN, which another lane holds.
__device__ Vector rotated(const Vector& own, int channel, const Half* cos, const Half* sin) {
  const bool is_first = channel < HALF_TURN;
  const int partner = (is_first ? channel + HALF_TURN : channel - HALF_TURN) / VECTOR;
  const Vector cosines = Vector::load(cos + channel % HALF_TURN);
  const Vector sines = Vector::load(sin + channel % HALF_TURN);
  Vector result;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const float other = __shfl_sync(ALL_LANES, own.at[i], partner, HEAD_LANES);
    result.at[i] = own.at[i] * cosines.at[i] + (is_first ? -other : other) * sines.at[i];
  }
  return result;
}

// A token's slot is its row in the cache: its block times the block size, plus its place there.
extern "C" __global__ __launch_bounds__(THREADS) void rotate_and_cache(
    const Half* qkv, const Half* bias, const Half* query_gain, const Half* key_gain, const Half* cos,
    const Half* sin, const int* positions, const int* slots, Half* queries, Half* key_cache, Half* value_cache) {
  const long long token = blockIdx.x;
  const int head = (blockIdx.y * THREADS + threadIdx.x) / HEAD_LANES;
  const int channel = threadIdx.x % HEAD_LANES * VECTOR;
  const bool is_query = head < HEADS;
  const bool is_value = head >= HEADS + KV_HEADS;

  // An idle lane goes on with zeros, because every lane of a warp must take part in a shuffle.
  const bool is_idle = head >= ALL_HEADS || channel >= HEAD_SIZE;
  Vector own = {};
  if (!is_idle) own = load_with_bias(qkv + token * ALL_HEADS * HEAD_SIZE, bias, head * HEAD_SIZE + channel);
  if (query_gain) {
    const float mean_square = lane_sum<HEAD_LANES>(own.sum_of_squares()) / HEAD_SIZE + QK_EPSILON;
    if (!is_idle && !is_value) own.normalize(mean_square, (is_query ? query_gain : key_gain) + channel);
  }
  const int angles = positions[token] * HALF_TURN;
  const Vector turned = rotated(own, channel, cos + angles, sin + angles);
  if (is_idle) return;
  if (!is_value && channel < ROTARY_SIZE) own = turned;

  if (is_query) {
    own.store(queries + (token * HEADS + head) * HEAD_SIZE + channel);
  } else {
    const long long cache_row = (long long)slots[token] * KV_HEADS + (head - HEADS) % KV_HEADS;
    own.store((is_value ? value_cache : key_cache) + cache_row * HEAD_SIZE + channel);
  }
}
