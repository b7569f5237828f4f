/* A stand-in for libcudart.so.13 over the simulated libcuda.so.1: enough for PyTorch to count GPUs,
 * make contexts, allocate and copy. Kernels are skipped, so computed values mean nothing.
 * torch_on_driver.py links in the rest of what PyTorch imports, as stubs that say so. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static __thread int current;
static __thread cudaError_t last_error;

/* As in the real runtime, the driver is loaded at first use: PyTorch must import without one. */
static void *from_driver(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver ? dlsym(driver, name) : NULL;
}

#define TEXT(name) #name /* After cuda.h has added its _v2. */
#define DRIVER(name) ((__typeof__(&name))from_driver(TEXT(name)))
/* The driver and the runtime give their errors the same numbers. */
#define TRY(call) for (cudaError_t status = (cudaError_t)(call); status;) return last_error = status

static cudaError_t start(void) {
    if (!DRIVER(cuInit)) return cudaErrorInsufficientDriver;
    return (cudaError_t)DRIVER(cuInit)(0);
}

/* Makes the device's primary context current. The runtime holds one reference to it, for ever. */
static cudaError_t enter(int device) {
    unsigned flags;
    int active;
    static CUcontext contexts[64];
    TRY(start());
    TRY(DRIVER(cuDevicePrimaryCtxGetState)(device, &flags, &active));
    if (!active || !contexts[device]) TRY(DRIVER(cuDevicePrimaryCtxRetain)(&contexts[device], device));
    TRY(DRIVER(cuCtxSetCurrent)(contexts[device]));
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *found) {
    *function = from_driver(name);
    *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

/* Errors */

cudaError_t cudaGetLastError(void) {
    cudaError_t status = last_error;
    last_error = cudaSuccess;
    return status;
}

const char *cudaGetErrorString(cudaError_t status) {
    const char *text = "no driver";
    if (DRIVER(cuGetErrorString)) DRIVER(cuGetErrorString)((CUresult)status, &text);
    return text;
}

const char *cudaGetErrorName(cudaError_t status) { return cudaGetErrorString(status); }

/* Devices */

cudaError_t cudaDriverGetVersion(int *version) {
    *version = 0;
    if (DRIVER(cuDriverGetVersion)) TRY(DRIVER(cuDriverGetVersion)(version));
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    TRY(start());
    TRY(DRIVER(cuDeviceGetCount)(count));
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    TRY(start());
    *device = current;
    return cudaSuccess;
}

/* Since CUDA 12, this makes the context. */
cudaError_t cudaSetDevice(int device) {
    TRY(enter(device));
    current = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Simulated", .major = 8, .warpSize = 32, .multiProcessorCount = 80,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048};
    char bus_id[32];
    TRY(start());
    TRY(DRIVER(cuDeviceGetUuid)(&properties->uuid, device));
    TRY(DRIVER(cuDeviceGetPCIBusId)(bus_id, sizeof bus_id, device));
    sscanf(bus_id, "%x:%x:%x", &properties->pciDomainID, &properties->pciBusID,
           &properties->pciDeviceID);
    return cudaSuccess;
}

/* Memory is the host's, and all work is done as it is issued. */

cudaError_t cudaMalloc(void **pointer, size_t size) {
    TRY(enter(current));
    TRY(DRIVER(cuMemAlloc)((CUdeviceptr *)pointer, size));
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    TRY(enter(current));
    if (pointer) TRY(DRIVER(cuMemFree)((CUdeviceptr)pointer));
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    TRY(enter(current));
    TRY(DRIVER(cuMemGetInfo)(available, total));
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    memmove(to, from, size);
    return cudaSuccess;
}

/* Streams */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *capture) {
    *capture = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return enter(current); }

/* What nvcc's generated code calls */

void **__cudaRegisterFatBinary(void *binary) { return binary; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}

/* This comes before each <<<launch>>>, which is skipped unless the answer is 0. */
unsigned __cudaPushCallConfiguration() { return 1; }
