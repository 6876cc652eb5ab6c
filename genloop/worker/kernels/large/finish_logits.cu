// Adds the head's bias to its product and leaves the logits in fp16, in place. The grid's x is the row.
// A vocabulary may have any size, so a thread takes one logit.

extern "C" __global__ __launch_bounds__(THREADS) void finish_logits(Half* logits, const Half* bias, int vocabulary) {
  const int id = blockIdx.y * THREADS + threadIdx.x;
  if (id >= vocabulary) return;
  Half& logit = logits[(long long)blockIdx.x * vocabulary + id];
  logit = to_fp16(widen(logit) + (bias ? widen(bias[id]) : 0));
}
