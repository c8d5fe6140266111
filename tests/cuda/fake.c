// A stand-in for NVIDIA's driver. It is strict where a real one would be slow or silently wrong:
// a copy happens only when it is waited for, and the host cannot read what it allocates.

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, STUB_LIBRARY = 34, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700 };
enum { HOST = 1, DEVICE = 2, RELAXED = 2, GPUS = 32, RANGES = 4096 };

// Set in each address from `cuMemAlloc`. Any other is taken for the host's, which lends it.
#define TAG ((uint64_t)1 << 62)

// Each test has a GPU of its own, and reads and sets these through `fake_gpu`.
typedef struct {
  uint64_t pinned_bytes, peak_pinned_bytes, copies, unpinned_copies, copied_bytes, misuses;
  uint64_t refuses_pins, fails_after_copies, failure_code, pauses_after_copies, has_wrong_kernel;
} Gpu;

typedef struct { char *start; size_t len; Gpu *gpu; } Range;

typedef struct { size_t x, y; int type; char *host; uint64_t device; void *array; size_t pitch; } Side;
typedef struct { Side from, to; size_t width, height; } Copy;
// An event is a position in a stream. A step of a stream is a copy, or the wait for an event.
typedef struct { struct Stream *stream; size_t position; } Event;
typedef struct { Copy copy; Event awaited; } Step;
typedef struct Stream { Gpu *gpu; Step *steps; size_t count, done; struct Stream *older; } Stream;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Gpu gpus[GPUS];
// Each guards the streams of one GPU.
static pthread_mutex_t stream_locks[GPUS];
static Stream *newest_streams[GPUS];
static Range pins[RANGES], allocations[RANGES];
static _Thread_local Gpu *contexts[8];
static _Thread_local int depth;
static _Thread_local unsigned capture_mode;

#define CURRENT(gpu) if (!depth) return INVALID_CONTEXT; Gpu *gpu = contexts[depth - 1]

static Range *find(Range *ranges, char *start, size_t len) {
  for (Range *r = ranges; r < ranges + RANGES; r++)
    if (r->start <= start && start + len <= r->start + r->len) return r;
  return NULL;
}

static Range *add(Range *ranges, Range range) {
  Range *vacant = find(ranges, NULL, 0);
  *vacant = range;
  return vacant;
}

// A real GPU would go on copying to the pages that were there when they were locked.
static int has_its_pages(Range *pin) {
  size_t page = sysconf(_SC_PAGESIZE), count = (pin->len + page - 1) / page;
  unsigned char *resident = malloc(count);
  int has_all = mincore(pin->start, pin->len, resident) == 0;
  for (size_t i = 0; has_all && i < count; i++) has_all = resident[i] & 1;
  free(resident);
  return has_all;
}

static char *start_of(Side side) { return side.type == HOST ? side.host : (char *)(side.device & ~TAG); }

static void queue(Stream *stream, Step step) {
  pthread_mutex_lock(&stream_locks[stream->gpu - gpus]);
  stream->steps = realloc(stream->steps, (stream->count + 1) * sizeof(Step));
  stream->steps[stream->count++] = step;
  pthread_mutex_unlock(&stream_locks[stream->gpu - gpus]);
}

// Does what the event depends on, and nothing else.
static void run_until(Event end, int skips_copies) {
  for (Stream *s = end.stream; s->done < end.position && s->done < s->count; s->done++) {
    Copy *c = &s->steps[s->done].copy;
    if (s->steps[s->done].awaited.stream) run_until(s->steps[s->done].awaited, skips_copies);
    for (size_t row = 0; !skips_copies && row < c->height; row++)
      memcpy(start_of(c->to) + row * c->to.pitch, start_of(c->from) + row * c->from.pitch, c->width);
  }
}

static void run(Event end, int skips_copies) {
  pthread_mutex_lock(&stream_locks[end.stream->gpu - gpus]);
  run_until(end, skips_copies);
  pthread_mutex_unlock(&stream_locks[end.stream->gpu - gpus]);
}

Gpu *fake_gpu(int number) { return &gpus[number]; }

// A test's stand-in for a kernel of the job: it queues a copy within the GPU.
void fake_kernel(Stream *stream, uint64_t to, uint64_t from, size_t len) {
  queue(stream, (Step){{{.type = DEVICE, .device = from}, {.type = DEVICE, .device = to}, len, 1}});
}

// Lets the GPU do a stream's work, even while the host's waits are paused.
void fake_run(Stream *stream) { run((Event){stream, SIZE_MAX}, 0); }

int cuGetErrorName(int code, const char **name) {
  *name = code == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL;
  return *name ? OK : INVALID_VALUE;
}

#ifdef STUB
// The toolkit's `libcuda.so`, which is only there to link against.
int cuInit(unsigned flags) { return STUB_LIBRARY; }
#else
int cuInit(unsigned flags) { return flags ? INVALID_VALUE : OK; }
#endif
int cuDeviceGet(int *device, int number) { *device = number; return number < GPUS ? OK : INVALID_DEVICE; }
int cuDevicePrimaryCtxRetain(Gpu **context, int device) { *context = &gpus[device]; return OK; }
int cuCtxPushCurrent_v2(Gpu *context) { if (depth == 8) abort(); contexts[depth++] = context; return OK; }
int cuCtxPopCurrent_v2(Gpu **context) { CURRENT(gpu); *context = gpu; depth--; return OK; }
int cuThreadExchangeStreamCaptureMode(unsigned *mode) { unsigned old = capture_mode; capture_mode = *mode; *mode = old; return OK; }

int cuMemAlloc_v2(uint64_t *address, size_t len) {
  CURRENT(gpu);
  pthread_mutex_lock(&lock);
  *address = (uint64_t)add(allocations, (Range){calloc(len, 1), len, gpu})->start | TAG;
  pthread_mutex_unlock(&lock);
  return OK;
}

int cuMemHostAlloc(void **start, size_t len) { return (*start = malloc(len)) ? OK : OUT_OF_MEMORY; }
int cuMemcpyHtoD_v2(uint64_t to, void *from, size_t len) { memcpy((char *)(to & ~TAG), from, len); return OK; }
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t len) { memcpy(to, (char *)(from & ~TAG), len); return OK; }

int cuMemHostRegister_v2(char *start, size_t len, unsigned is_portable) {
  CURRENT(gpu);
  if (gpu->refuses_pins) return OUT_OF_MEMORY;
  for (volatile char *byte = start; byte < start + len; byte += 4096) *byte = *byte;
  pthread_mutex_lock(&lock);
  gpu->misuses += is_portable != 1 || find(pins, start, 1);
  add(pins, (Range){start, len, gpu});
  gpu->pinned_bytes += len;
  if (gpu->pinned_bytes > gpu->peak_pinned_bytes) gpu->peak_pinned_bytes = gpu->pinned_bytes;
  pthread_mutex_unlock(&lock);
  return OK;
}

int cuMemHostUnregister(char *start) {
  CURRENT(gpu);
  pthread_mutex_lock(&lock);
  Range *pin = find(pins, start, 1);
  gpu->misuses += !pin || pin->start != start || !has_its_pages(pin);
  if (pin) pin->gpu->pinned_bytes -= pin->len, *pin = (Range){0};
  pthread_mutex_unlock(&lock);
  return OK;
}

int cuStreamCreate(Stream **stream, unsigned is_non_blocking) {
  CURRENT(gpu);
  *stream = calloc(1, sizeof(Stream));
  (*stream)->gpu = gpu;
  pthread_mutex_lock(&stream_locks[gpu - gpus]);
  (*stream)->older = newest_streams[gpu - gpus];
  newest_streams[gpu - gpus] = *stream;
  pthread_mutex_unlock(&stream_locks[gpu - gpus]);
  return is_non_blocking == 1 ? OK : INVALID_VALUE;
}

int cuMemcpy2DAsync_v2(const Copy *copy, Stream *stream) {
  CURRENT(gpu);
  Side host = copy->from.type == HOST ? copy->from : copy->to;
  Side device = copy->from.type == HOST ? copy->to : copy->from;
  size_t gaps = copy->height - 1, width = copy->width;
  pthread_mutex_lock(&lock);
  Range *pin = find(pins, host.host, gaps * host.pitch + width);
  Range *allocation = find(allocations, start_of(device), gaps * device.pitch + width);
  int is_wrong = !stream || stream->gpu != gpu || host.type != HOST || device.type != DEVICE ||
                 host.pitch < width || device.pitch < width || (pin && !has_its_pages(pin)) ||
                 (device.device & TAG && (!allocation || allocation->gpu != gpu));
  gpu->misuses += is_wrong;
  gpu->unpinned_copies += !pin;
  gpu->copies++;
  gpu->copied_bytes += width * copy->height;
  pthread_mutex_unlock(&lock);
  if (is_wrong) return INVALID_VALUE;
  queue(stream, (Step){*copy});
  return OK;
}

int cuMemcpyDtoHAsync_v2(char *to, uint64_t from, size_t len, Stream *stream) {
  Copy copy = {{.type = DEVICE, .device = from, .pitch = len}, {.type = HOST, .host = to, .pitch = len}, len, 1};
  return cuMemcpy2DAsync_v2(&copy, stream);
}

int cuMemcpyHtoDAsync_v2(uint64_t to, char *from, size_t len, Stream *stream) {
  Copy copy = {{.type = HOST, .host = from, .pitch = len}, {.type = DEVICE, .device = to, .pitch = len}, len, 1};
  return cuMemcpy2DAsync_v2(&copy, stream);
}

int cuStreamSynchronize(Stream *stream);

int cuModuleLoadData(Gpu **module, const char *ptx) {
  CURRENT(gpu);
  *module = gpu;
  return strstr(ptx, ".entry digest(") ? OK : INVALID_VALUE;
}

int cuModuleGetFunction(Gpu **function, Gpu *module, const char *name) {
  *function = module;
  return strcmp(name, "digest") ? INVALID_VALUE : OK;
}

// It cannot run PTX, so it computes what the one kernel is meant to.
int cuLaunchKernel(Gpu *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, Stream *stream, uint64_t **arguments, void **extra) {
  CURRENT(gpu);
  if (function != gpu || stream->gpu != gpu || !blocks || threads % 32 || grid_y * grid_z * block_y * block_z != 1 || extra)
    return INVALID_VALUE;
  int code = cuStreamSynchronize(stream);
  char *start = (char *)(*arguments[0] & ~TAG);
  uint64_t *sum = (uint64_t *)(*arguments[2] & ~TAG);
  for (uint64_t offset = 0, len = *arguments[1]; offset < len && !gpu->has_wrong_kernel; offset += 8) {
    uint64_t word = 0;
    memcpy(&word, start + offset, len - offset < 8 ? len - offset : 8);
    word ^= (offset / 8 + 1) * 0x9e3779b97f4a7c15;
    for (int round = 0; round < 2; round++) word ^= (word & 0xffffffff) * (word >> 32);
    *sum += word;
  }
  return code;
}

int cuEventCreate(Event **event, unsigned flags) {
  CURRENT(gpu);
  return (*event = calloc(1, sizeof(Event))) ? OK : OUT_OF_MEMORY;
}

int cuEventDestroy_v2(Event *event) { free(event); return OK; }

int cuEventRecord(Event *event, Stream *stream) {
  CURRENT(gpu);
  if (!stream || stream->gpu != gpu) return INVALID_VALUE;
  pthread_mutex_lock(&stream_locks[gpu - gpus]);
  *event = (Event){stream, stream->count};
  pthread_mutex_unlock(&stream_locks[gpu - gpus]);
  return OK;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
  CURRENT(gpu);
  // A real driver would not wait at all for an event that is not recorded yet.
  if (!stream || stream->gpu != gpu || !event->stream || flags) return INVALID_VALUE;
  queue(stream, (Step){.awaited = *event});
  return OK;
}

int cuEventSynchronize(Event *event) {
  CURRENT(gpu);
  // In any other mode, this would break a graph that another thread is capturing.
  if (capture_mode != RELAXED) return INVALID_VALUE;
  for (volatile Gpu *g = gpu; g->pauses_after_copies && g->copies > g->pauses_after_copies;) usleep(1000);
  pthread_mutex_lock(&lock);
  int fails = gpu->fails_after_copies && gpu->copies > gpu->fails_after_copies;
  pthread_mutex_unlock(&lock);
  run(*event, fails);
  return !fails ? OK : gpu->failure_code ? gpu->failure_code : ILLEGAL_ADDRESS;
}

int cuStreamSynchronize(Stream *stream) { return cuEventSynchronize(&(Event){stream, SIZE_MAX}); }

int cuCtxSynchronize(void) {
  CURRENT(gpu);
  for (volatile Gpu *g = gpu; g->pauses_after_copies && g->copies > g->pauses_after_copies;) usleep(1000);
  pthread_mutex_lock(&stream_locks[gpu - gpus]);
  for (Stream *s = newest_streams[gpu - gpus]; s; s = s->older) run_until((Event){s, SIZE_MAX}, 0);
  pthread_mutex_unlock(&stream_locks[gpu - gpus]);
  return OK;
}
