/* Stands in for libamdhip64.so.7, and for the one call of libhsa-runtime64 that is reached through it. */
#include "gpu.h"

enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL, RANGE_SIZE = 12 };
enum { NOT_FOUND = 500 };
enum { TYPE_DEVICE = 2, TYPE_MANAGED };
enum { HSA_ERROR = 0x1000, HSA_INVALID_ALLOCATION = 0x1003, HSA_INVALID_AGENT, HSA_OUT_OF_RESOURCES = 0x1008 };

static __thread int current;

int hipInit(unsigned flags) { CALL_OR(UNKNOWN); return start(flags); }
int hipGetDeviceCount(int *count) { CALL; *count = GPUS; return OK; }
int hipDeviceGet(int *gpu, int index) { CALL; *gpu = index; return is_gpu(index) ? OK : INVALID_DEVICE; }
int hipDeviceGetName(char *text, int len, int gpu) { CALL; return tell_name(text, len, gpu); }
int hipDeviceGetPCIBusId(char *text, int len, int gpu) { CALL; return tell_address(text, len, gpu); }
int hipRuntimeGetVersion(int *version) { CALL; *version = has_quirk("rocm-6.0") ? 60032831 : 70051831; return OK; }
int hipGetLastError(void) { return OK; }
const char *hipGetErrorString(int code) { return code == OUT_OF_MEMORY ? "out of memory" : "unknown error"; }

int hipGetDevice(int *gpu) { CALL; *gpu = current; return OK; }

int hipSetDevice(int gpu) {
    CALL;
    if (!is_gpu(gpu)) return INVALID_DEVICE;
    entered += (gpu != 0) - (current != 0);
    current = gpu;
    return OK;
}

int hipThreadExchangeStreamCaptureMode(int *mode) { CALL; return exchange_capture_mode(mode); }

int hipMalloc(void **address, size_t len) {
    CALL;
    *address = NULL;
    return len ? allocate((uintptr_t *)address, len, current) : OK;
}

int hipFree(void *address) { CALL; return release((uintptr_t)address); }
int hipStreamCreateWithFlags(void **stream, unsigned flags) { CALL; return create_stream(stream, flags, current); }
int hipStreamDestroy(void *stream) { CALL; return destroy_stream(stream); }
int hipStreamSynchronize(void *stream) { LOCK; return wait_for(stream, is_due); }

int hipMemsetD8Async(void *to, unsigned char value, size_t len, void *stream) {
    CALL;
    return queue(shadow_of((uintptr_t)to, len, stream), NULL, value, len);
}

int hipMemcpyHtoDAsync(void *to, const void *from, size_t len, void *stream) {
    CALL;
    return queue(shadow_of((uintptr_t)to, len, stream), from, 0, len);
}

int hipMemcpyDtoHAsync(void *to, void *from, size_t len, void *stream) {
    CALL;
    if (has_quirk("lost-copies")) return OK;
    return queue(to, shadow_of((uintptr_t)from, len, stream), 0, len);
}

/* To HIP, all memory that it did not allocate itself is one allocation without end. */
int hipMemGetAddressRange(void **start, size_t *size, void *address) {
    CALL;
    struct allocation *it = find((uintptr_t)address, 1);
    if (!it) return NOT_FOUND;
    *start = (void *)base_of(it), *size = has_quirk("untracked") ? SIZE_MAX : it->len;
    return OK;
}

int hipPointerGetAttribute(void *value, int which, void *address) {
    CALL;
    struct allocation *it = find((uintptr_t)address, 1);
    if (!it) return INVALID_VALUE;
    switch (which) {
    case MEMORY_TYPE: *(unsigned *)value = has_quirk("managed") ? TYPE_MANAGED : TYPE_DEVICE; return OK;
    case IS_MANAGED: *(_Bool *)value = has_quirk("managed"); return OK;
    case DEVICE_ORDINAL: *(int *)value = it->gpu; return OK;
    case RANGE_SIZE: misuse("a size was asked for in a way that gives only 32 bits");
    default: return INVALID_VALUE;
    }
}

/* The dmabuf is of all the memory around the allocation, and the offset says where the range is in it. */
int hsa_amd_portable_export_dmabuf(const void *address, size_t len, int *fd, uint64_t *offset) {
    CALL_OR(HSA_ERROR);
    struct allocation *it = find((uintptr_t)address, len);
    if (!it) return HSA_INVALID_ALLOCATION;
    if (has_quirk("no-dmabuf")) return HSA_INVALID_AGENT;
    int exported = export_pages(it, 0, it->size);
    if (exported == -1) return HSA_OUT_OF_RESOURCES;
    *fd = exported, *offset = (const char *)address - it->reserved;
    return OK;
}
