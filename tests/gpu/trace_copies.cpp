// Logs every copy that the GPU makes for a process, as "<kind> <bytes>" lines in
// $COPY_TRACE_FOLDER/<pid>. The driver loads it into any process that has CUDA_INJECTION64_PATH set.

#include <cupti.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

static FILE* trace;

static void CUPTIAPI lend_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  *size = 1 << 20;
  *buffer = static_cast<uint8_t*>(aligned_alloc(8, *size));
  *most_records = 0;
}

static void CUPTIAPI read_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS) {
    if (record->kind != CUPTI_ACTIVITY_KIND_MEMCPY) continue;
    // Later versions of this record only add fields at its end.
    const auto* copy = reinterpret_cast<CUpti_ActivityMemcpy5*>(record);
    const char* kind = copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH   ? "to_host"
                       : copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD ? "to_device"
                                                                           : "on_device";
    fprintf(trace, "%s %llu\n", kind, static_cast<unsigned long long>(copy->bytes));
  }
  fflush(trace);
  free(buffer);
}

extern "C" int InitializeInjection() {
  const std::string folder = getenv("COPY_TRACE_FOLDER");
  trace = fopen((folder + "/" + std::to_string(getpid())).c_str(), "w");
  cuptiActivityRegisterCallbacks(lend_buffer, read_buffer);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY);
  std::thread([] {
    for (;; usleep(100000)) cuptiActivityFlushAll(0);
  }).detach();
  return 1;
}
