/* Two imaginary GPUs, for cuda.c and hip.c to put their vendors' calls on.
 *
 * It does the least that cuda.h, hip_runtime_api.h and hsa_ext_amd.h promise:
 * - The processor cannot touch a device address, and new memory is not cleared.
 * - An allocation is aligned to 256 bytes, not to a page.
 * - A fill or a copy runs only when something waits for its stream, and never if that wait fails.
 * - Another thread is always capturing a graph, which the default stream or capture mode would end.
 * - It tears itself down at exit, by handlers that it adds as it starts and at its first work.
 * - A dmabuf keeps its memory after the allocation is freed. Here it is a memfd.
 *
 * TEST_GPU_QUIRKS  any of no-gpu, no-dmabuf, peer-memory, managed; for HIP, untracked, rocm-6.0, lost-copies
 * TEST_GPU_FAIL    the number of the one call that is to fail, from 1
 * TEST_GPU_LEDGER  a file that gets, at exit, the call that failed and what was never given back
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GPUS = 2, NON_BLOCKING = 1, ALIGNMENT = 256, MOST_ALLOCATIONS = 1024 };
static const size_t CAPACITY = (size_t)1 << 30;

/* Both vendors give these the same numbers. */
enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, INVALID_DEVICE, UNKNOWN = 999 };

struct allocation {
    int gpu;
    /* The addresses that the program sees, and a mapping through which the copies go. */
    char *reserved, *shadow;
    size_t size, len;
    /* The one range that has been exported, if fd is not -1. */
    int fd;
    size_t exported_at, exported_len;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct allocation allocations[MOST_ALLOCATIONS];
static struct { char *to; const char *from; int value; size_t len; } pending;
static pid_t started_in;
static long is_torn_down, has_worked;
static long calls;
static const char *failed = "nothing";
/* What a well-behaved program brings back to zero. */
static int allocated, retained, entered, relaxed, streams;
static __thread int capture_mode;

static int has_quirk(const char *name) {
    const char *quirks = getenv("TEST_GPU_QUIRKS");
    return quirks && strstr(quirks, name);
}

/* For what a real driver would not refuse, but get wrong. */
static void misuse(const char *what) {
    fprintf(stderr, "test GPU: %s\n", what);
    abort();
}

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&mutex);
}

static int is_due_to_fail(const char *call) {
    if (started_in && started_in != getpid()) misuse("a forked child called the driver");
    if (is_torn_down) misuse("the driver was called after its teardown");
    pthread_mutex_lock(&mutex);
    const char *number = getenv("TEST_GPU_FAIL");
    if (!number || ++calls != atol(number)) return 0;
    failed = call;
    return 1;
}

/* Opens each call: it takes the lock until the call returns, and may fail it. */
#define LOCK __attribute__((cleanup(unlock))) int is_due = is_due_to_fail(__func__)
#define CALL_OR(failure) LOCK; if (is_due) return failure
#define CALL CALL_OR(UNKNOWN); if (!started_in) return NOT_INITIALIZED

__attribute__((destructor)) static void write_ledger(void) {
    const char *path = getenv("TEST_GPU_LEDGER");
    FILE *file = path && calls ? fopen(path, "w") : NULL;
    if (!file) return;
    fprintf(file, "%s %d %d %d %d %d", failed, allocated, retained, entered, relaxed, streams);
    fclose(file);
}

static void tear_down(void) {
    is_torn_down = 1;
}

static int start(unsigned flags) {
    if (flags) return INVALID_VALUE;
    if (has_quirk("no-gpu")) return NO_DEVICE;
    started_in = getpid();
    atexit(tear_down);
    return OK;
}

static int is_gpu(int gpu) {
    return gpu >= 0 && gpu < GPUS;
}

static int tell_name(char *text, int len, int gpu) {
    return is_gpu(gpu) ? snprintf(text, len, "Test GPU %d", gpu), OK : INVALID_DEVICE;
}

static int tell_address(char *text, int len, int gpu) {
    return is_gpu(gpu) ? snprintf(text, len, "0000:%02X:00.0", 0x3c + 0x80 * gpu), OK : INVALID_DEVICE;
}

static int exchange_capture_mode(int *mode) {
    int old = capture_mode;
    relaxed += (*mode == 2) - (old == 2);
    capture_mode = *mode;
    *mode = old;
    return OK;
}

static uintptr_t base_of(const struct allocation *it) {
    return (uintptr_t)it->reserved + ALIGNMENT;
}

static struct allocation *find(uintptr_t address, size_t len) {
    for (struct allocation *it = allocations; it < allocations + MOST_ALLOCATIONS; it++)
        if (it->reserved && address - base_of(it) < it->len && len <= it->len - (address - base_of(it)))
            return it;
    return NULL;
}

static char *shadow_of(uintptr_t address, size_t len, void *stream) {
    struct allocation *it = find(address, len);
    if (!it) misuse("a copy leaves its allocation");
    if (!stream || *(int *)stream != it->gpu) misuse("a copy is on the default stream, or on another GPU's");
    return it->shadow + (address - (uintptr_t)it->reserved);
}

static void check_capture_mode(void) {
    if (capture_mode != 2) misuse("a call could have broken another thread's capture");
}

static int finish_stream(void) {
    check_capture_mode();
    if (pending.to && pending.from) memcpy(pending.to, pending.from, pending.len);
    if (pending.to && !pending.from) memset(pending.to, pending.value, pending.len);
    pending.to = NULL;
    return OK;
}

/* A stream is a block of the heap that holds its GPU's index. They all share one queue. */
static int create_stream(void *stream, unsigned flags, int gpu) {
    if (flags != NON_BLOCKING) misuse("a stream would wait for the default one");
    *(*(int **)stream = malloc(sizeof gpu)) = gpu;
    streams++;
    return OK;
}

static int destroy_stream(void *stream) {
    free(stream);
    streams--;
    return OK;
}

static int wait_for(void *stream, int fails) {
    if (!stream) misuse("the default stream was used");
    if (fails) pending.to = NULL;
    return fails ? UNKNOWN : finish_stream();
}

static int allocate(uintptr_t *address, size_t len, int gpu) {
    check_capture_mode();
    struct allocation *it = allocations;
    while (it < allocations + MOST_ALLOCATIONS && it->reserved) it++;
    if (len > CAPACITY || it == allocations + MOST_ALLOCATIONS) return OUT_OF_MEMORY;
    size_t page = getpagesize(), size = (ALIGNMENT + len + page - 1) / page * page;
    char *shadow = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* With peer memory an adapter can pin the address, which only an accessible one can show. */
    char *reserved = has_quirk("peer-memory") ? shadow : mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (shadow == MAP_FAILED || reserved == MAP_FAILED) return OUT_OF_MEMORY;
    memset(shadow, 0xa5, size);
    *it = (struct allocation){.gpu = gpu, .reserved = reserved, .shadow = shadow, .size = size, .len = len, .fd = -1};
    *address = base_of(it);
    allocated++;
    return OK;
}

static int release(uintptr_t address) {
    struct allocation *it = find(address, 1);
    if (!it || base_of(it) != address) misuse("memory was freed that is not allocated");
    finish_stream();
    if (it->fd != -1) close(it->fd);
    if (it->shadow != it->reserved) munmap(it->shadow, it->size);
    munmap(it->reserved, it->size);
    it->reserved = NULL;
    allocated--;
    return OK;
}

/* Queues a copy, or with no source a fill. */
static int queue(void *to, const void *from, int value, size_t len) {
    finish_stream();
    if (!has_worked++) atexit(tear_down);
    pending.to = to, pending.from = from, pending.value = value, pending.len = len;
    return OK;
}

/* Moves whole pages of an allocation into a memfd that starts with them. Gives a descriptor, or -1. */
static int export_pages(struct allocation *it, size_t at, size_t len) {
    if (it->fd == -1) {
        int fd = memfd_create("dmabuf", MFD_CLOEXEC);
        if (fd == -1 || write(fd, it->shadow + at, len) != (ssize_t)len) return -1;
        mmap(it->shadow + at, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
        it->fd = fd, it->exported_at = at, it->exported_len = len;
    }
    if (it->exported_at != at || it->exported_len != len) misuse("it can export only one range of an allocation");
    return dup(it->fd);
}
