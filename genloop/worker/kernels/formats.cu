// The weight formats, as ONNX Runtime's operators store them, since both read one copy.
//
// A matrix has a row for each output. A lane loads 16 bytes of a row at once, and unpacks them in
// pieces of 8 weights. A quantized row has a scale for each GROUP columns.
//
//   BITS 16           Halves.
//   BITS 8 or 4       MatMulNBits: a weight is (level - zero point) * scale, with Half scales.
//   BITS 8 and FP8    MatMulBlockQuantizedFp8Weight: E4M3 times a float scale.
//
// Converting integers one by one would be slower than reading them. So a level is instead masked into
// the mantissa of a large power of two, two at a time, and that power is subtracted. This pairs the
// weights 16 bits apart, and `Staged` orders the activations to match.

constexpr int PER_LOAD = 128 / BITS;
constexpr int PIECES = PER_LOAD / 8;
constexpr int GROUPS = (INPUTS + GROUP - 1) / GROUP;
constexpr long long ROW_BYTES = (BITS == 16 || FP8 ? INPUTS : GROUPS * GROUP) * BITS / 8;

constexpr u32 BOTH = 0x00010001;
constexpr Pair ONES = (BF16 ? 0x3f80 : 0x3c00) * BOTH;
constexpr Pair SIGNS = 0x8000 * BOTH;
// The power of two whose last mantissa bit is worth 1: 128 in bf16, and 1024 in fp16.
constexpr Pair POWER = (BF16 ? 0x4300 : 0x6400) * BOTH;

__device__ Pair add(Pair a, Pair b) { return multiply_add(a, ONES, b); }
__device__ Pair multiply(Pair a, Pair b) { return multiply_add(a, b, SIGNS); }

struct Matrix {
  const unsigned char* weights;
  const void* scales;
  const unsigned char* zero_points;  // Two in a byte. Only with ZERO_POINTS, which needs BITS 4.
};

// One lane's load. Nothing is computed from it until it is unpacked, so that loads overlap.
struct Packed {
  uint4 bits;
  u32 scale_bits, zero_points;

  __device__ static Packed load(const Matrix& matrix, int row, int column) {
    Packed packed{};
    if (column >= INPUTS) return packed;
    packed.bits = load_once(matrix.weights + row * ROW_BYTES + column * BITS / 8);
    const int group = column / GROUP;
    if (FP8) packed.scale_bits = __ldg((const u32*)matrix.scales + row * GROUPS + group);
    if (BITS < 16 && !FP8) packed.scale_bits = __ldg((const Half*)matrix.scales + row * GROUPS + group);
    if (ZERO_POINTS) packed.zero_points = __ldg(matrix.zero_points + row * ((GROUPS + 1) / 2) + group / 2);
    return packed;
  }

  __device__ uint4 unpack(int piece, int column) const {
    if (BITS == 16) return bits;
    const u32 words[] = {bits.x, bits.y, bits.z, bits.w};
    Pair pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 word = words[BITS == 4 ? piece : (2 * piece + i / 2) % 4];
      if (BITS == 4) pairs[i] = from_int4(word, i, column);
      if (BITS == 8) pairs[i] = FP8 ? from_fp8(word, i % 2) : from_int8(word >> i % 2 * 8);
      pairs[i] = multiply(pairs[i], scale());
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  __device__ Pair scale() const {
    if (!FP8) return scale_bits * BOTH;
    // E4M3's bits are moved into a Half as they are, so the two exponent biases differ by this.
    const float value = __uint_as_float(scale_bits) * (BF16 ? 0x1p120f : 0x1p8f);
    return pack(value, value);
  }

  // The nibbles i and i + 4, less their zero point.
  __device__ Pair from_int4(u32 word, int i, int column) const {
    const u32 zero = ZERO_POINTS ? zero_points >> column / GROUP % 2 * 4 & 15 : 8;
    if (BF16 || i % 2 == 0)
      return add(mask_and_flip(word >> 4 * i, 0x000f * BOTH, POWER), SIGNS | POWER | zero * BOTH);
    // fp16's mantissa also holds a byte's upper nibble in place, which saves a shift. This is
    // (1024 + 16 * level) / 16 - (64 + zero).
    const Pair large = mask_and_flip(word >> 4 * (i - 1), 0x00f0 * BOTH, POWER);
    return multiply_add(large, 0x2c00 * BOTH, (0xd400 | zero << 4) * BOTH);
  }

  // The bytes `first` and `first + 2`, with their exponents and mantissas moved into a Half's.
  __device__ static Pair from_fp8(u32 word, int first) {
    return widen_signed_bytes(word, first) << (BF16 ? 4 : 7) & (BF16 ? 0x87f0 : 0xbf80) * BOTH;
  }

  // The bytes 0 and 2, less 128.
  __device__ static Pair from_int8(u32 word) {
    if (!BF16) return add(mask_and_flip(word, 0x00ff * BOTH, POWER), SIGNS | POWER | 128 * BOTH);
    // bf16's mantissa holds only seven bits. The eighth chooses between subtracting 128 and 256.
    return add(mask_and_flip(word, 0x007f * BOTH, POWER), mask_and_flip(word, 0x0080 * BOTH, 0xc380 * BOTH));
  }
};
