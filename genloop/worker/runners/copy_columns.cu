// Copies runs of columns between pairs of [rows, heads, columns, head size] tensors.
//
// The table has a Pair for each grid z, and after those a Move for each grid y. The blocks along x
// share one move of one pair. If it `clears`, the other columns of a move's target row become zero.

struct Pair {
  const char* source;
  char* target;
  long long source_width, target_width, heads, column_bytes;
};

struct Move {
  long long source_row, source_column, target_row, target_column, count;
};

template <typename Word>
__device__ void copy(const Pair& pair, const Move& move, bool clears) {
  const int column_words = pair.column_bytes / sizeof(Word);
  const int run = move.count * column_words;
  const int before = clears ? move.target_column * column_words : 0;
  const int written = clears ? pair.target_width * column_words : run;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < written * pair.heads; i += gridDim.x * blockDim.x) {
    const int head = i / written, word = i % written - before;
    const long long from = (move.source_row * pair.heads + head) * pair.source_width;
    const long long to = (move.target_row * pair.heads + head) * pair.target_width;
    const Word* source = (const Word*)(pair.source + (from + move.source_column) * pair.column_bytes);
    Word* target = (Word*)(pair.target + (to + move.target_column) * pair.column_bytes);
    target[word] = 0 <= word && word < run ? source[word] : Word{};
  }
}

extern "C" __global__ void copy_columns(const Pair* table, int clears) {
  const Pair pair = table[blockIdx.z];
  const Move move = ((const Move*)(table + gridDim.z))[blockIdx.y];
  const bool is_aligned = ((long long)pair.source | (long long)pair.target | pair.column_bytes) % 16 == 0;
  if (is_aligned) {
    copy<uint4>(pair, move, clears);
  } else {
    copy<unsigned short>(pair, move, clears);
  }
}
