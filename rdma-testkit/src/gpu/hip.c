/* Stands in for libamdhip64.so.7, and for the one call of libhsa-runtime64 that is reached through it. */
#include "gpu.h"

enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL, RANGE_START_ADDR = 11, RANGE_SIZE };
enum { TYPE_DEVICE = 2, TYPE_MANAGED };
enum { HSA_ERROR = 0x1000, HSA_INVALID_ALLOCATION = 0x1003, HSA_INVALID_AGENT, HSA_OUT_OF_RESOURCES = 0x1008 };

static __thread int current;

int hipInit(unsigned flags) { CALL_OR(UNKNOWN); return start(flags); }
int hipGetDeviceCount(int *count) { CALL; *count = GPUS; return OK; }
int hipDeviceGet(int *gpu, int index) { CALL; *gpu = index; return is_gpu(index) ? OK : INVALID_DEVICE; }
int hipDeviceGetName(char *text, int len, int gpu) { CALL; return tell_name(text, len, gpu); }
int hipDeviceGetPCIBusId(char *text, int len, int gpu) { CALL; return tell_address(text, len, gpu); }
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
int hipMemsetD8(void *to, unsigned char value, size_t len) { CALL; return store((uintptr_t)to, NULL, value, len); }
int hipMemcpyHtoD(void *to, const void *from, size_t len) { CALL; return store((uintptr_t)to, from, 0, len); }
int hipMemcpyDtoH(void *to, void *from, size_t len) { CALL; return load(to, (uintptr_t)from, len); }
int hipStreamSynchronize(void *stream) { CALL; return stream ? INVALID_VALUE : finish_stream(); }

int hipPointerGetAttribute(void *value, int which, void *address) {
    CALL;
    struct allocation *it = find((uintptr_t)address, 1);
    if (!it) return INVALID_VALUE;
    switch (which) {
    case MEMORY_TYPE: *(unsigned *)value = has_quirk("managed") ? TYPE_MANAGED : TYPE_DEVICE; return OK;
    case IS_MANAGED: *(unsigned *)value = has_quirk("managed"); return OK;
    case DEVICE_ORDINAL: *(int *)value = it->gpu; return OK;
    case RANGE_START_ADDR: *(uintptr_t *)value = base_of(it); return OK;
    case RANGE_SIZE: *(size_t *)value = it->len; return OK;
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
