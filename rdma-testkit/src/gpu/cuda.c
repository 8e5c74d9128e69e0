/* Stands in for libcuda.so.1. With -DVENDOR_HEADER the types and constants are those of cuda.h. */
#include "gpu.h"

#ifdef VENDOR_HEADER
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUpointer_attribute, CUmemRangeHandleType, CUstreamCaptureMode;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUstream;
enum {
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_NOT_SUPPORTED = 801,
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
    CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
    CU_MEMORYTYPE_DEVICE = 2,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
};
#endif

/* Each primary context is the count of its references. */
static int contexts[GPUS];
static __thread int *stack[64], depth;

#define CALL_IN_CONTEXT CALL; if (!depth || !*stack[depth - 1]) return CUDA_ERROR_INVALID_CONTEXT

CUresult cuInit(unsigned flags) { CALL_OR(UNKNOWN); return start(flags); }
CUresult cuDeviceGetCount(int *count) { CALL; *count = GPUS; return OK; }
CUresult cuDeviceGet(CUdevice *gpu, int index) { CALL; *gpu = index; return is_gpu(index) ? OK : INVALID_DEVICE; }
CUresult cuDeviceGetName(char *text, int len, CUdevice gpu) { CALL; return tell_name(text, len, gpu); }
CUresult cuDeviceGetPCIBusId(char *text, int len, CUdevice gpu) { CALL; return tell_address(text, len, gpu); }

CUresult cuGetErrorString(CUresult code, const char **text) {
    *text = (int)code == OUT_OF_MEMORY ? "out of memory" : (int)code == INVALID_VALUE ? "invalid argument" : NULL;
    return *text ? OK : INVALID_VALUE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice gpu) {
    CALL;
    *value = !has_quirk("no-dmabuf");
    return which == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED && is_gpu(gpu) ? OK : INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice gpu) {
    CALL;
    if (!is_gpu(gpu)) return INVALID_DEVICE;
    *context = (CUcontext)&contexts[gpu];
    contexts[gpu]++, retained++;
    return OK;
}

/* The last release resets the GPU, which frees all its memory. */
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice gpu) {
    CALL;
    if (!is_gpu(gpu) || !contexts[gpu]) misuse("a context was released too often");
    contexts[gpu]--, retained--;
    for (struct allocation *it = allocations; !contexts[gpu] && it < allocations + MOST_ALLOCATIONS; it++)
        if (it->gpu == gpu) it->len = 0;
    return OK;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) { CALL; stack[depth++] = (int *)context; entered++; return OK; }
CUresult cuCtxPopCurrent_v2(CUcontext *context) { CALL_IN_CONTEXT; *context = (CUcontext)stack[--depth]; entered--; return OK; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { CALL; return exchange_capture_mode((int *)mode); }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t len) {
    CALL_IN_CONTEXT;
    return len ? allocate((uintptr_t *)address, len, stack[depth - 1] - contexts) : INVALID_VALUE;
}

CUresult cuMemFree_v2(CUdeviceptr address) { CALL_IN_CONTEXT; return release(address); }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { CALL_IN_CONTEXT; return create_stream(stream, flags, stack[depth - 1] - contexts); }
CUresult cuStreamDestroy_v2(CUstream stream) { CALL_IN_CONTEXT; return destroy_stream(stream); }
CUresult cuStreamSynchronize(CUstream stream) { LOCK; return wait_for(stream, is_due); }

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t len, CUstream stream) {
    CALL_IN_CONTEXT;
    return queue(shadow_of(to, len, stream), NULL, value, len);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t len, CUstream stream) {
    CALL_IN_CONTEXT;
    return queue(shadow_of(to, len, stream), from, 0, len);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t len, CUstream stream) {
    CALL_IN_CONTEXT;
    return queue(to, shadow_of(from, len, stream), 0, len);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    CALL;
    struct allocation *it = find(address, 1);
    if (!it) return INVALID_VALUE;
    switch (which) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)value = CU_MEMORYTYPE_DEVICE; return OK;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)value = has_quirk("managed"); return OK;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = it->gpu; return OK;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)value = base_of(it); return OK;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)value = it->len; return OK;
    default: return INVALID_VALUE;
    }
}

/* It changes nothing here, since memory from cuMemMap cannot have it. */
CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute which, CUdeviceptr address) {
    CALL;
    if (which != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS || *(unsigned *)value != 1 || !find(address, 1))
        misuse("a pointer was given an attribute that it cannot have");
    return OK;
}

CUresult cuMemGetHandleForAddressRange(void *fd, CUdeviceptr address, size_t len, CUmemRangeHandleType type,
                                       unsigned long long flags) {
    CALL_IN_CONTEXT;
    if (has_quirk("no-dmabuf")) return CUDA_ERROR_NOT_SUPPORTED;
    struct allocation *it = find(address, 1);
    if (!it || (address | len) % getpagesize() || type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || flags) return INVALID_VALUE;
    size_t at = address - (uintptr_t)it->reserved;
    if (!len || len > it->size - at) return INVALID_VALUE;
    return (*(int *)fd = export_pages(it, at, len)) == -1 ? OUT_OF_MEMORY : OK;
}
