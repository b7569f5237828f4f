/* A simulated libcuda.so.1: devices, contexts and memory accounting. cupy_on_cpu/ adds kernels.
 * The rest of cuda.h is linked in as weak stubs that answer "not supported". */
#include "state.h"
#include <cuda.h>
#include <pthread.h>

#define MAX_DEPTH 64
enum { FABRIC_NOT_STARTED = 1, FABRIC_IN_PROGRESS };

struct CUctx_st {
    int device, references;
    bool primary;
};

typedef struct {
    Gpu gpu;
    int record, contexts;
    unsigned long long bytes;
    struct CUctx_st primary;
} Device;

static Device devices[MAX_GPUS];
static int device_count;
static pid_t started_by; /* CUDA is unusable in a child forked after it started. */
static pthread_mutex_t accounts = PTHREAD_MUTEX_INITIALIZER;
static __thread CUcontext stack[MAX_DEPTH];
static __thread int depth;

#define REQUIRE_STARTED if (started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED
#define REQUIRE_DEVICE(ordinal) \
    REQUIRE_STARTED;            \
    if (ordinal < 0 || ordinal >= device_count) return CUDA_ERROR_INVALID_DEVICE
#define REQUIRE_CONTEXT \
    REQUIRE_STARTED;    \
    if (!depth || !stack[depth - 1]->references) return CUDA_ERROR_INVALID_CONTEXT

/* Numbering */

static unsigned long long address(const Device *device) {
    unsigned domain, bus, slot;
    sscanf(device->gpu.bus_id, "%x:%x:%x", &domain, &bus, &slot);
    return (unsigned long long)domain << 16 | bus << 8 | slot;
}

static int by_address(const void *one, const void *other) {
    if (address(one) == address(other))
        return ((const Device *)one)->gpu.number - ((const Device *)other)->gpu.number;
    return address(one) < address(other) ? -1 : 1;
}

static int fastest_first(const void *one, const void *other) {
    long lead = ((const Device *)other)->gpu.speed - ((const Device *)one)->gpu.speed;
    return lead ? lead : by_address(one, other);
}

/* The position that one entry of CUDA_VISIBLE_DEVICES names, or -1. */
static int resolve(const char *entry, const Device *all, int count) {
    if (!strncmp(entry, "GPU-", 4) || !strncmp(entry, "MIG-", 4)) {
        int matches = 0, match = -1;
        for (int i = 0; i < count; i++)
            if (!strncmp(all[i].gpu.uuid, entry, strlen(entry))) matches++, match = i;
        return matches == 1 ? match : -1;
    }
    char *end;
    long index = strtol(entry, &end, 10);
    return end != entry && index >= 0 && index < count ? index : -1;
}

/* Lists the GPUs that work. One in MIG mode is left out, and its instances take its place. */
static int list_devices(Device *all) {
    int count = 0;
    Gpu gpu;
    for (int number = 0; number < MAX_GPUS && read_gpu(number, &gpu); number++) {
        if (gpu.error || gpu.hangs || !may_open(&gpu)) continue;
        if (!gpu.mig) all[count++].gpu = gpu;
        for (int place = 0; gpu.mig && place < MAX_INSTANCES && count < MAX_GPUS; place++)
            if (read_gpu(INSTANCE_NUMBER(number, place), &all[count].gpu) && may_open(&all[count].gpu))
                count++;
    }
    return count;
}

/* From driver 570 on, a process gets one compute instance of each GPU instance, and whole GPUs too.
 * Before, it gets the first instance and nothing else. */
static void apply_mig_rules(void) {
    int kept = 0;
    for (int i = 0; i < device_count; i++) {
        const Gpu *gpu = &devices[i].gpu;
        if (is_instance(gpu) && !has_version(570)) {
            devices[0] = devices[i];
            device_count = 1;
            return;
        }
        bool has_sibling = false;
        for (int j = 0; is_instance(gpu) && j < kept; j++)
            has_sibling |= devices[j].gpu.minor == gpu->minor &&
                           devices[j].gpu.gpu_instance == gpu->gpu_instance;
        if (!has_sibling) devices[kept++] = devices[i];
    }
    device_count = kept;
}

static CUresult enumerate(void) {
    Device all[MAX_GPUS] = {0};
    int count = list_devices(all);
    const char *order = getenv("CUDA_DEVICE_ORDER"), *visible = getenv("CUDA_VISIBLE_DEVICES");
    bool pci_order = order && !strcmp(order, "PCI_BUS_ID");
    qsort(all, count, sizeof *all, pci_order ? by_address : fastest_first);
    device_count = 0;
    if (!visible) {
        memcpy(devices, all, sizeof all);
        device_count = count;
        return CUDA_SUCCESS;
    }
    bool seen[MAX_GPUS] = {0};
    for (char *rest = strdupa(visible), *entry; (entry = strsep(&rest, ","));) {
        int position = resolve(entry, all, count);
        if (position < 0) break;
        if (seen[position]) return CUDA_ERROR_INVALID_DEVICE;
        seen[position] = true;
        devices[device_count++] = all[position];
    }
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    if (started_by) return started_by == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    if (access(NODE "/driver", F_OK)) return CUDA_ERROR_NO_DEVICE;
    CUresult status = enumerate();
    if (status) return status;
    apply_mig_rules();
    if (!device_count) return CUDA_ERROR_NO_DEVICE;
    for (int i = 0; i < device_count; i++) {
        long fabric = devices[i].gpu.fabric_state;
        if (fabric == FABRIC_NOT_STARTED || fabric == FABRIC_IN_PROGRESS)
            return CUDA_ERROR_SYSTEM_NOT_READY;
    }
    for (int i = 0; i < device_count; i++) open_gpu(&devices[i].gpu);
    started_by = getpid();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char **text) {
    switch (status) {
    case CUDA_ERROR_OUT_OF_MEMORY: *text = "out of memory"; break;
    case CUDA_ERROR_NOT_INITIALIZED: *text = "initialization error"; break;
    case CUDA_ERROR_DEVICE_UNAVAILABLE: *text = "device busy or unavailable"; break;
    case CUDA_ERROR_NO_DEVICE: *text = "no CUDA-capable device"; break;
    case CUDA_ERROR_INVALID_DEVICE: *text = "invalid device ordinal"; break;
    case CUDA_ERROR_SYSTEM_NOT_READY: *text = "system not yet initialized"; break;
    case CUDA_ERROR_NOT_SUPPORTED: *text = "not simulated"; break;
    default: *text = "simulated CUDA error";
    }
    return CUDA_SUCCESS;
}

/* Devices */

CUresult cuDeviceGetCount(int *count) {
    REQUIRE_STARTED;
    *count = device_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *out, int room, CUdevice ordinal) {
    REQUIRE_DEVICE(ordinal);
    const Gpu *gpu = &devices[ordinal].gpu;
    snprintf(out, room, "%s", gpu->cuda_bus_id[0] ? gpu->cuda_bus_id : gpu->bus_id);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice ordinal) {
    REQUIRE_DEVICE(ordinal);
    const Gpu *gpu = &devices[ordinal].gpu;
    const char *digits = (gpu->cuda_uuid[0] ? gpu->cuda_uuid : gpu->uuid) + strlen("GPU");
    for (int i = 0; i < 16; i++, digits += 2) {
        if (*digits == '-') digits++;
        sscanf(digits, "%2hhx", (unsigned char *)&uuid->bytes[i]);
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice ordinal) {
    REQUIRE_DEVICE(ordinal);
    Gpu now;
    if (!read_gpu(devices[ordinal].gpu.number, &now)) return CUDA_ERROR_UNKNOWN;
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE ? now.compute_mode : 0;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = now.capability / 10;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = now.capability % 10;
    return CUDA_SUCCESS;
}

/* Accounting */

static void record_path(const Device *device, char *path) {
    snprintf(path, PATH_MAX, NODE "/contexts/%s/%d", device->gpu.uuid, getpid());
}

static bool is_in_cgroup(const char *cgroup, unsigned pid) {
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/cgroup.procs", cgroup);
    FILE *file = fopen(path, "re");
    unsigned member = 0;
    while (file && member != pid && fscanf(file, "%u", &member) == 1) continue;
    if (file) fclose(file);
    return member == pid;
}

/* The memory that this process can have and has left, within any limit on its cgroup. */
static void measure(const Gpu *gpu, size_t *available, size_t *total) {
    char path[PATH_MAX], cgroup[PATH_MAX], own[PATH_MAX] = "";
    unsigned long long limit, own_limit = 0, used = 0;
    *available = free_bytes(gpu);
    *total = gpu->total_mib * MIB;
    snprintf(path, sizeof path, NODE "/limits/%s", gpu->uuid);
    FILE *file = fopen(path, "re");
    if (!file) return;
    while (fscanf(file, "%llu %4095[^\n]", &limit, cgroup) == 2)
        if (is_in_cgroup(cgroup, getpid())) own_limit = limit, strcpy(own, cgroup);
    fclose(file);
    if (!own[0] || own_limit >= *total) return;
    Process processes[MAX_PROCESSES];
    for (int i = list_processes(gpu, processes); i--;)
        if (is_in_cgroup(own, processes[i].pid)) used += processes[i].bytes;
    *total = own_limit;
    if (used + *available > own_limit) *available = used < own_limit ? own_limit - used : 0;
}

static CUresult charge(Device *device, long long bytes) {
    size_t available, total;
    measure(&device->gpu, &available, &total);
    if (bytes > 0 && (size_t)bytes > available)
        return CUDA_ERROR_OUT_OF_MEMORY;
    device->bytes += bytes;
    bool written = pwrite(device->record, &device->bytes, sizeof device->bytes, 0) > 0;
    return written ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

static CUresult open_record(Device *device) {
    char path[PATH_MAX];
    Process others[MAX_PROCESSES];
    long mode = device->gpu.compute_mode;
    if (mode == CU_COMPUTEMODE_PROHIBITED ||
        (mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS && list_processes(&device->gpu, others)))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    record_path(device, path);
    unlink(path); /* A killed process with this pid may have left one. */
    device->record = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    if (device->record < 0) return CUDA_ERROR_OPERATING_SYSTEM;
    fchmod(device->record, 0644);
    fcntl(device->record, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK});
    return CUDA_SUCCESS;
}

static void close_record(Device *device) {
    char path[PATH_MAX];
    record_path(device, path);
    unlink(path);
    close(device->record);
    device->bytes = 0;
}

static CUresult attach(Device *device) {
    if (!read_gpu(device->gpu.number, &device->gpu)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    usleep(device->gpu.context_ms * 1000);
    if (device->gpu.error) return CUDA_ERROR_UNKNOWN;
    if (device->gpu.no_context) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (device->gpu.retirement_pending && device->gpu.double_bit_pages)
        return CUDA_ERROR_ECC_UNCORRECTABLE;
    /* One process at a time, so that exclusive mode admits exactly one. */
    int gate = open(NODE "/contexts", O_RDONLY | O_CLOEXEC);
    flock(gate, LOCK_EX);
    pthread_mutex_lock(&accounts);
    CUresult status = device->contexts ? CUDA_SUCCESS : open_record(device);
    if (!status) {
        status = charge(device, device->gpu.context_mib * MIB);
        if (!status) device->contexts++;
        else if (!device->contexts) close_record(device);
    }
    pthread_mutex_unlock(&accounts);
    close(gate);
    return status;
}

static void detach(Device *device) {
    pthread_mutex_lock(&accounts);
    charge(device, -(long long)(device->gpu.context_mib * MIB));
    if (!--device->contexts) close_record(device);
    pthread_mutex_unlock(&accounts);
}

/* Contexts */

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE_STARTED;
    if (!context || depth == MAX_DEPTH) return CUDA_ERROR_INVALID_VALUE;
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE_STARTED;
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (context) *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    REQUIRE_STARTED;
    if (depth) depth--;
    return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    REQUIRE_STARTED;
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    REQUIRE_CONTEXT;
    *device = stack[depth - 1]->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *params, unsigned flags,
                     CUdevice ordinal) {
    REQUIRE_DEVICE(ordinal);
    CUresult status = attach(&devices[ordinal]);
    if (status) return status;
    *context = malloc(sizeof **context);
    **context = (struct CUctx_st){.device = ordinal, .references = 1};
    return cuCtxPushCurrent(*context);
}

/* This does not end a primary context. */
CUresult cuCtxDetach(CUcontext context) {
    REQUIRE_STARTED;
    if (!context || (!context->primary && !context->references)) return CUDA_ERROR_INVALID_CONTEXT;
    if (depth && stack[depth - 1] == context) depth--;
    if (!context->primary) {
        context->references = 0;
        detach(&devices[context->device]);
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice ordinal) {
    REQUIRE_DEVICE(ordinal);
    CUcontext primary = &devices[ordinal].primary;
    CUresult status = primary->references ? CUDA_SUCCESS : attach(&devices[ordinal]);
    if (status) return status;
    *primary = (struct CUctx_st){ordinal, primary->references + 1, true};
    *context = primary;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal) {
    REQUIRE_DEVICE(ordinal);
    CUcontext primary = &devices[ordinal].primary;
    if (!primary->references) return CUDA_ERROR_INVALID_CONTEXT;
    if (!--primary->references) detach(&devices[ordinal]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags, int *active) {
    REQUIRE_DEVICE(ordinal);
    *flags = 0;
    *active = devices[ordinal].primary.references > 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice ordinal) {
    REQUIRE_DEVICE(ordinal);
    if (devices[ordinal].primary.references) detach(&devices[ordinal]);
    devices[ordinal].primary.references = 0;
    return CUDA_SUCCESS;
}

/* Memory is the host's. Each block has a header, and CUDA's alignment. */

#define ALIGNMENT 512

typedef struct {
    Device *device;
    size_t size;
} Header;

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
    REQUIRE_CONTEXT;
    Device *device = &devices[stack[depth - 1]->device];
    void *block;
    if (posix_memalign(&block, ALIGNMENT, ALIGNMENT + size)) return CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&accounts);
    CUresult status = charge(device, size);
    pthread_mutex_unlock(&accounts);
    if (status) {
        free(block);
        return status;
    }
    *(Header *)block = (Header){device, size};
    *pointer = (CUdeviceptr)block + ALIGNMENT;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
    REQUIRE_CONTEXT;
    Header *header = (Header *)(pointer - ALIGNMENT);
    pthread_mutex_lock(&accounts);
    CUresult status = charge(header->device, -(long long)header->size);
    pthread_mutex_unlock(&accounts);
    free(header);
    return status;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    REQUIRE_CONTEXT;
    measure(&devices[stack[depth - 1]->device].gpu, available, total);
    return CUDA_SUCCESS;
}
