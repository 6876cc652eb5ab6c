// How one kernel hands its results to the next.
//
// Every kernel is compiled for a batch of up to TOKENS tokens, which is a multiple of 8.

// Adds to a tile's sums what each lane holds: 8 weights of its rows g and g + 8, and 8 staged inputs.
__device__ void multiply_piece(float (&sums)[4], uint4 upper, uint4 lower, uint4 input) {
  mma(sums, upper.x, lower.x, upper.y, lower.y, input.x, input.y);
  mma(sums, upper.z, lower.z, upper.w, lower.w, input.z, input.w);
}

// A token's place in the step and in the cache. `token_places` in fused.py has the same columns.
struct Place {
  int position;
  int span_start;  // The positions from here on are new in this step, and not yet in the cache.
  int logit_row;   // -1 if its logits are not wanted
  int adapter;
  int blocks[MAX_BLOCKS];
};

// A product's input, stored in the order in which product.cu reads it, so that a warp's load is 512
// contiguous bytes. That order depends on how many of the product's weights fit in 16 bytes.
struct Staged {
  Half* values;
  int weights_per_load;  // 8, 16 or 32

  __device__ void store(int token, int column, float value) const {
    const int pieces = weights_per_load / 8;
    const int load = column >> (__ffs(weights_per_load) - 1);
    const int piece = column / 8 & (pieces - 1);
    // Unpacking pairs up weights that are not neighbours: see formats.cu.
    int within = column % 8;
    if (weights_per_load == 16) within = within / 4 * 4 + within % 2 * 2 + within / 2 % 2;
    if (weights_per_load == 32) within = within % 4 * 2 + within / 4;
    values[(((load / 4 * pieces + piece) * TOKENS + token) * 4 + load % 4) * 8 + within] = narrow(value);
  }
};

// RMS norms have no kernel of their own. Whoever writes the residual stream also stages it times the
// norm's gain, and adds up its squares. The next product then scales its results by the inverse RMS.
//
// The squares are in a table with a row of TOKENS for each norm. They are doubles, so that the order
// in which blocks add to them does not show in the result.
__device__ float inverse_rms(double squares) { return rsqrtf(float(squares) / HIDDEN + EPSILON); }

// The stream could overflow fp16 when staged, and its RMS is not yet known. So it is scaled by that of
// the norm before, with room for a layer that makes it much larger.
__device__ float staging_scale(double earlier_squares) { return inverse_rms(earlier_squares) / 16; }
