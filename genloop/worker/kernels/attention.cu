// Attention over the paged cache, with the query and key norms and the rotary embedding before it.
//
// A block has one token, and up to 8 query heads that share a key head, so that it reads each key
// once. The grid is (splits, head groups, tokens). A long context is split over the blocks along x,
// and the last of them to finish merges their results.
//
// A warp takes tiles of 16 positions, and keeps a running softmax. Keys and values go from memory
// straight to registers, the first of them before the kernel waits for its input.
//
// The keys of the token's own span are not in the cache yet. The first split computes them for itself,
// as one more tile. So a draft sees the drafts before it, and a span has at most 16 tokens.
//
// In a LARGE_STEP the products on either side are cuBLAS's. The input is then in half precision and
// lacks its bias, and the output is plain rows.

constexpr int THREADS = WARPS * WARP;
constexpr int TILE = 16;
constexpr int GROUP_HEADS = HEADS / KV_HEADS;
constexpr int BLOCK_HEADS = GROUP_HEADS < 8 ? GROUP_HEADS : 8;
constexpr int BLOCKS_PER_GROUP = (GROUP_HEADS + 7) / 8;
constexpr int QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_SIZE;
constexpr int CACHE_STRIDE = KV_HEADS * HEAD_SIZE;
constexpr int KEY_LOADS = (HEAD_SIZE + 31) / 32;
constexpr int VALUE_LOADS = (HEAD_SIZE + 63) / 64;
constexpr int DEPTH = HEAD_SIZE <= 64 ? 2 : 1;  // The tiles that a warp has on their way.
constexpr int PER_LANE = (HEAD_SIZE + WARP - 1) / WARP;
constexpr float LOWEST = -1e30f;
constexpr float LOG2_E = 1.44269504f;

// 16 positions, of which those from `first` to before `end` count. The rest are never read, since a
// block's unused part may hold anything.
struct Tile {
  uint4 keys[2][KEY_LOADS];      // The positions g and g + 8.
  uint4 values[4][VALUE_LOADS];  // The positions of this lane's scores.
  int first, end;

  __device__ static int scored_position(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8; }
  __device__ bool counts(int position) const { return first <= position && position < end; }

  template <class Load>
  __device__ void fill(const Half* all_keys, const Half* all_values, int stride, Load load) {
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const auto part = [&](const Half* rows, int position, int channel) {
      return counts(position) && channel < HEAD_SIZE ? load(rows + position * stride + channel) : uint4{};
    };
#pragma unroll
    for (int i = 0; i < 2 * KEY_LOADS; ++i)
      keys[i / KEY_LOADS][i % KEY_LOADS] = part(all_keys, g + i / KEY_LOADS * 8, i % KEY_LOADS * 32 + 8 * t);
#pragma unroll
    for (int i = 0; i < 4 * VALUE_LOADS; ++i)
      values[i / VALUE_LOADS][i % VALUE_LOADS] =
          part(all_values, scored_position(i / VALUE_LOADS), i % VALUE_LOADS * 64 + 8 * g);
  }
};

// A warp's running softmax. Scores are the queries times the keys, with head g in row g. The weighted
// values are computed transposed, because the scores then already lie where the tensor cores want B.
struct Softmax {
  float best = LOWEST, mass = 0;  // Of head g. The mass is that of this lane's positions.
  float weighted[VALUE_LOADS][4][4] = {};  // The channels 8g to 8g + 7 of the heads 2t and 2t + 1.

  __device__ void add(const Tile& tile, const Half (*queries)[HEAD_SIZE]) {
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    float products[2][4] = {};
#pragma unroll
    for (int i = 0; i < KEY_LOADS; ++i) {
      const int channel = 32 * i + 8 * t;
      const uint4 query = g < BLOCK_HEADS && channel < HEAD_SIZE ? *(const uint4*)&queries[g][channel] : uint4{};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma(products[half], query.x, 0, query.y, 0, tile.keys[half][i].x, tile.keys[half][i].y);
        mma(products[half], query.z, 0, query.w, 0, tile.keys[half][i].z, tile.keys[half][i].w);
      }
    }
    float scores[4], new_best = best;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = tile.counts(Tile::scored_position(i)) ? products[i / 2][i % 2] * (SCALE * LOG2_E) : 2 * LOWEST;
      new_best = fmaxf(new_best, scores[i]);
    }
    new_best = fmaxf(new_best, __shfl_xor_sync(ALL_LANES, new_best, 1));
    new_best = fmaxf(new_best, __shfl_xor_sync(ALL_LANES, new_best, 2));
    const float kept = exp2f(best - new_best);
    best = new_best;
    mass *= kept;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = exp2f(scores[i] - best);
      mass += scores[i];
    }
    const float kept_of_heads[] = {__shfl_sync(ALL_LANES, kept, 8 * t), __shfl_sync(ALL_LANES, kept, 8 * t + 4)};
    const Pair early = pack(scores[0], scores[1]), late = pack(scores[2], scores[3]);
#pragma unroll
    for (int i = 0; i < VALUE_LOADS; ++i)
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        Pair channels[4];  // Two channels of each position, regrouped below as two positions of each.
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const uint4 row = tile.values[j][i];
          channels[j] = pair == 0 ? row.x : pair == 1 ? row.y : pair == 2 ? row.z : row.w;
          weighted[i][pair][j] *= kept_of_heads[j % 2];
        }
        mma(weighted[i][pair], __byte_perm(channels[0], channels[1], 0x5410), __byte_perm(channels[0], channels[1], 0x7632),
            __byte_perm(channels[2], channels[3], 0x5410), __byte_perm(channels[2], channels[3], 0x7632), early, late);
      }
  }
};

// One output channel's softmax over a part of the context.
struct Partial {
  float best = LOWEST, mass = 0, weighted = 0;

  __device__ void merge(float other_best, float other_mass, float other_weighted) {
    const float new_best = fmaxf(best, other_best);
    const float own = exp2f(best - new_best), other = exp2f(other_best - new_best);
    best = new_best;
    mass = mass * own + other_mass * other;
    weighted = weighted * own + other_weighted * other;
  }
};

// A head's gain and rotation, as two factors for each of a lane's channels: one for the channel
// itself, and one for the partner that it turns with.
struct Rotation {
  float own[PER_LANE], other[PER_LANE];

  __device__ static int partner(int channel) {
    if (channel >= ROTARY_SIZE) return channel;
    return channel < ROTARY_SIZE / 2 ? channel + ROTARY_SIZE / 2 : channel - ROTARY_SIZE / 2;
  }

  __device__ void load(const Half* cos, const Half* sin, const Half* gain, bool turns) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const int channel = min(int(i * WARP + threadIdx.x % WARP), HEAD_SIZE - 1);
      const int angle = min(channel, partner(channel));
      const bool is_turned = turns && channel < ROTARY_SIZE;
      own[i] = is_turned ? widen(cos[angle]) : 1;
      other[i] = is_turned ? widen(sin[angle]) * (channel == angle ? -1 : 1) : 0;
      if (gain) {
        own[i] *= widen(gain[channel]);
        other[i] *= widen(gain[partner(channel)]);
      }
    }
  }
};

__device__ float load_qkv(const void* qkv, const Half* bias, int token, int column) {
  if (!LARGE_STEP) return ((const float*)qkv)[token * QKV_WIDTH + column];
  return widen(((const Half*)qkv)[token * QKV_WIDTH + column]) + (bias ? widen(bias[column]) : 0);
}

// `window` is how many positions a token sees, its own included. `arrivals` is all zero between launches.
extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void attention(
    const void* qkv, const Half* bias, Half* key_cache, Half* value_cache, const Half* cos, const Half* sin,
    const Half* query_gain, const Half* key_gain, int window, const Place* places, float4* split_results,
    int* arrivals, Half* attended, int next_weights_per_load) {
  __shared__ __align__(16) Half queries[BLOCK_HEADS][HEAD_SIZE], new_keys[TILE][HEAD_SIZE], new_values[TILE][HEAD_SIZE];
  __shared__ float warp_weighted[WARPS][BLOCK_HEADS][HEAD_SIZE], warp_best[WARPS][8], warp_mass[WARPS][8];
  __shared__ bool is_last_to_finish;
  let_next_kernel_start();
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int split = blockIdx.x, token = blockIdx.z, kv_head = blockIdx.y / BLOCKS_PER_GROUP;
  const int heads_before = blockIdx.y % BLOCKS_PER_GROUP * 8;
  const int first_head = kv_head * GROUP_HEADS + heads_before, heads = min(8, GROUP_HEADS - heads_before);
  const Place& place = places[token];
  const int position = place.position, span_start = place.span_start;
  if (LARGE_STEP && position < 0) return;  // It only pads the batch.

  const int first_seen = max(0, position + 1 - window);
  const int first_tile = min(first_seen, span_start) / TILE, tiles = (span_start + TILE - 1) / TILE - first_tile;
  const int splits = max(1, min(int(gridDim.x), tiles / SPLIT_TILES));
  if (split >= splits) return;
  const int end_tile = first_tile + tiles * (split + 1) / splits;
  const auto cache_offset = [&](int at) {
    return ((long long)place.blocks[at / BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE) * CACHE_STRIDE + kv_head * HEAD_SIZE;
  };
  const auto load_cached = [&](Tile& tile, int index) {
    if (index >= end_tile) return;
    const long long offset = cache_offset(index * TILE);
    tile.first = first_seen - index * TILE;
    tile.end = span_start - index * TILE;
    tile.fill(key_cache + offset, value_cache + offset, CACHE_STRIDE, [](const Half* at) { return load_once(at); });
  };

  // A warp prepares one vector at a time: the queries, and then a key and a value for each new token.
  const int new_tokens = split == 0 ? position + 1 - span_start : 0;
  const int vectors = heads + 2 * new_tokens;
  const auto is_value = [&](int vector) { return vector >= heads && (vector - heads) % 2; };
  const auto position_of = [&](int vector) { return vector < heads ? position : span_start + (vector - heads) / 2; };
  const auto gain_of = [&](int vector) { return vector < heads ? query_gain : is_value(vector) ? nullptr : key_gain; };
  Rotation rotation;
  const auto load_rotation = [&](int vector) {
    const int angles = position_of(vector) * (ROTARY_SIZE / 2);
    if (vector < vectors) rotation.load(cos + angles, sin + angles, gain_of(vector), !is_value(vector));
  };

  Tile ahead[DEPTH];
  const int own_first_tile = first_tile + tiles * split / splits + warp;
#pragma unroll
  for (int depth = 0; depth < DEPTH; ++depth) load_cached(ahead[depth], own_first_tile + depth * WARPS);
  load_rotation(warp);

  wait_for_earlier_kernels();
  for (int vector = warp; vector < vectors; vector += WARPS) {
    const int at = position_of(vector);
    const int head = vector < heads ? first_head + vector : HEADS + is_value(vector) * KV_HEADS + kv_head;
    const auto source = [&](int channel) { return load_qkv(qkv, bias, token + at - position, head * HEAD_SIZE + channel); };
    float turned[PER_LANE], squares = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const int channel = min(i * WARP + lane, HEAD_SIZE - 1);
      const float value = source(channel);
      turned[i] = value * rotation.own[i] + source(Rotation::partner(channel)) * rotation.other[i];
      if (i * WARP + lane < HEAD_SIZE) squares += value * value;
    }
    const float scale = gain_of(vector) ? rsqrtf(lane_sum(squares) / HEAD_SIZE + QK_EPSILON) : 1;
    Half* target = vector < heads ? queries[vector] : (is_value(vector) ? new_values : new_keys)[at - span_start];
    const bool is_cached = vector >= heads && at == position && heads_before == 0;
    Half* cached = (is_value(vector) ? value_cache : key_cache) + cache_offset(position);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const int channel = i * WARP + lane;
      if (channel < HEAD_SIZE) target[channel] = narrow(turned[i] * scale);
      if (channel < HEAD_SIZE && is_cached) cached[channel] = narrow(turned[i] * scale);
    }
    load_rotation(vector + WARPS);
  }
  __syncthreads();

  Softmax softmax;
  for (int first = own_first_tile; first < end_tile; first += DEPTH * WARPS)
#pragma unroll
    for (int depth = 0; depth < DEPTH; ++depth) {
      const int index = first + depth * WARPS;
      if (index < end_tile) softmax.add(ahead[depth], queries);
      load_cached(ahead[depth], index + DEPTH * WARPS);
    }
  if (new_tokens && warp == WARPS - 1) {
    ahead[0].first = first_seen - span_start;
    ahead[0].end = new_tokens;
    ahead[0].fill(new_keys[0], new_values[0], HEAD_SIZE, [](const Half* at) { return *(const uint4*)at; });
    softmax.add(ahead[0], queries);
  }

  const int g = lane / 4, t = lane % 4;
  const float mass = lane_sum<4>(softmax.mass);
  if (t == 0) {
    warp_best[warp][g] = softmax.best;
    warp_mass[warp][g] = mass;
  }
#pragma unroll
  for (int i = 0; i < 16 * VALUE_LOADS; ++i) {
    const int load = i / 16, pair = i / 4 % 4, j = i % 4;
    const int head = 2 * t + j % 2, channel = 64 * load + 8 * g + 2 * pair + j / 2;
    if (head < heads && channel < HEAD_SIZE) warp_weighted[warp][head][channel] = softmax.weighted[load][pair][j];
  }
  __syncthreads();

  const auto store = [&](int output, const Partial& whole) {
    const int column = first_head * HEAD_SIZE + output;
    if (LARGE_STEP) attended[token * HEADS * HEAD_SIZE + column] = narrow(whole.weighted / whole.mass);
    else Staged{attended, next_weights_per_load}.store(token, column, whole.weighted / whole.mass);
  };
  const int group = token * gridDim.y + blockIdx.y;
  const auto result_of = [&](int split, int output) {
    return &split_results[(group * gridDim.x + split) * BLOCK_HEADS * HEAD_SIZE + output];
  };
  for (int output = threadIdx.x; output < heads * HEAD_SIZE; output += THREADS) {
    const int head = output / HEAD_SIZE;
    Partial partial;
#pragma unroll
    for (int i = 0; i < WARPS; ++i) partial.best = fmaxf(partial.best, warp_best[i][head]);
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
      const float share = exp2f(warp_best[i][head] - partial.best);
      partial.mass += share * warp_mass[i][head];
      partial.weighted += share * warp_weighted[i][head][output % HEAD_SIZE];
    }
    if (splits == 1) store(output, partial);
    else *result_of(split, output) = {partial.best, partial.mass, partial.weighted, 0};
  }
  if (splits == 1) return;

  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    is_last_to_finish = atomicAdd(&arrivals[group], 1) == splits - 1;
    if (is_last_to_finish) arrivals[group] = 0;
    __threadfence();
  }
  __syncthreads();
  if (!is_last_to_finish) return;
  for (int output = threadIdx.x; output < heads * HEAD_SIZE; output += THREADS) {
    Partial partial;
#pragma unroll 8
    for (int i = 0; i < splits; ++i) {
      const float4 other = __ldcg(result_of(i, output));
      partial.merge(other.x, other.y, other.z);
    }
    store(output, partial);
  }
}
