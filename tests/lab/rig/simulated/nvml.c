/* A simulated libnvidia-ml.so.1. With -DOLD_DRIVER it lacks the calls that driver 470 lacks. */
#include "state.h"
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

static int starts;
static int visible[MAX_GPUS], visible_count;

/* A handle is the GPU's file number plus one. */
static nvmlReturn_t look_up(nvmlDevice_t handle, Gpu *gpu) {
    if (!starts) return NVML_ERROR_UNINITIALIZED;
    if (!read_gpu((long)handle - 1, gpu)) return NVML_ERROR_INVALID_ARGUMENT;
    while (gpu->hangs) pause();
    return gpu->error;
}

#define LOOK_UP(handle, gpu)                      \
    Gpu gpu;                                      \
    nvmlReturn_t gpu##_status = look_up(handle, &gpu); \
    if (gpu##_status) return gpu##_status

static nvmlReturn_t copy_text(char *out, unsigned room, const char *text) {
    bool fits = (unsigned)snprintf(out, room, "%s", text) < room;
    return fits ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

/* The driver */

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    int error = 0, hangs = 0;
    FILE *file = fopen(NODE "/driver", "re");
    if (!file) return NVML_ERROR_DRIVER_NOT_LOADED;
    if (fscanf(file, "error %d hangs %d", &error, &hangs) != 2) error = NVML_ERROR_UNKNOWN;
    fclose(file);
    while (hangs) pause();
    if (error) return error;
    Gpu gpu;
    visible_count = 0;
    for (int number = 0; number < MAX_GPUS && read_gpu(number, &gpu); number++)
        if (may_open(&gpu)) visible[visible_count++] = number;
    starts++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) {
    if (!starts) return NVML_ERROR_UNINITIALIZED;
    starts--;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t status) { return "simulated NVML error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned room) {
    return copy_text(out, room, "580.00.00");
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = visible_count;
    return starts ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *handle) {
    if (index >= (unsigned)visible_count) return NVML_ERROR_INVALID_ARGUMENT;
    *handle = (nvmlDevice_t)(visible[index] + 1L);
    LOOK_UP(*handle, gpu);
    return NVML_SUCCESS;
}

/* Identity */

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *out, unsigned room) {
    LOOK_UP(handle, gpu);
    return copy_text(out, room, gpu.uuid);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *out, unsigned room) {
    LOOK_UP(handle, gpu);
    return copy_text(out, room, gpu.model);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t handle, unsigned *minor) {
    LOOK_UP(handle, gpu);
    *minor = gpu.minor;
    return NVML_SUCCESS;
}

static nvmlReturn_t describe_address(const char *bus_id, nvmlPciInfo_t *pci) {
    memset(pci, 0, sizeof *pci);
    sscanf(bus_id, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    snprintf(pci->busId, sizeof pci->busId, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t handle, nvmlPciInfo_t *pci) {
    LOOK_UP(handle, gpu);
    return describe_address(gpu.bus_id, pci);
}

/* Modes and health */

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t handle, nvmlComputeMode_t *mode) {
    LOOK_UP(handle, gpu);
    *mode = gpu.compute_mode;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDisplayActive(nvmlDevice_t handle, nvmlEnableState_t *active) {
    LOOK_UP(handle, gpu);
    *active = gpu.display;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t handle, unsigned *current, unsigned *pending) {
    LOOK_UP(handle, gpu);
    *current = *pending = gpu.mig;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t handle, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *count) {
    LOOK_UP(handle, gpu);
    if (gpu.ecc_errors < 0) return NVML_ERROR_NOT_SUPPORTED;
    *count = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED ? gpu.ecc_errors : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t handle, unsigned *corrected,
                                       unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    LOOK_UP(handle, gpu);
    *corrected = *uncorrected = *pending = 0;
    *failed = gpu.remap_failed;
    return NVML_SUCCESS;
}

/* Load */

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t handle, nvmlUtilization_t *rates) {
    LOOK_UP(handle, gpu);
    if (gpu.mig) return NVML_ERROR_NOT_SUPPORTED;
    *rates = (nvmlUtilization_t){.gpu = gpu.utilization};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t handle, unsigned long long *energy) {
    LOOK_UP(handle, gpu);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *energy = gpu.watts * (now.tv_sec * 1000ULL + now.tv_nsec / 1000000);
    return gpu.watts ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

#ifdef OLD_DRIVER
#define RESERVED_COUNTS_AS_USED 0
#else
#define RESERVED_COUNTS_AS_USED 1
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t handle, nvmlMemory_v2_t *memory) {
    LOOK_UP(handle, gpu);
    if (gpu.no_memory_figures) return NVML_ERROR_NOT_SUPPORTED;
    memory->total = gpu.total_mib * MIB;
    memory->reserved = gpu.reserved_mib * MIB;
    memory->used = used_bytes(&gpu);
    memory->free = memory->total - memory->reserved - memory->used;
    return NVML_SUCCESS;
}
#endif

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t handle, nvmlMemory_t *memory) {
    LOOK_UP(handle, gpu);
    if (gpu.no_memory_figures) return NVML_ERROR_NOT_SUPPORTED;
    memory->total = gpu.total_mib * MIB;
    memory->used = used_bytes(&gpu) + RESERVED_COUNTS_AS_USED * gpu.reserved_mib * MIB;
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

static nvmlReturn_t copy_processes(const Gpu *gpu, const Process *processes, unsigned found,
                                   unsigned *count, nvmlProcessInfo_t *out) {
    if (gpu->no_process_list) return NVML_ERROR_NOT_SUPPORTED;
    unsigned room = *count;
    *count = found;
    if (found > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < found; i++) {
        unsigned long long bytes = gpu->no_memory_figures ? ~0ULL : processes[i].bytes;
        out[i] = (nvmlProcessInfo_t){processes[i].pid, bytes, ~0u, ~0u};
    }
    return NVML_SUCCESS;
}

#ifdef OLD_DRIVER
#define NEWEST(name) name##_v2
#else
#define NEWEST(name) name##_v3
#endif

nvmlReturn_t NEWEST(nvmlDeviceGetComputeRunningProcesses)(nvmlDevice_t handle, unsigned *count,
                                                          nvmlProcessInfo_t *out) {
    LOOK_UP(handle, gpu);
    Process processes[MAX_PROCESSES];
    int found = list_processes(&gpu, processes);
    if (gpu.phantom_pid) processes[found++] = (Process){gpu.phantom_pid, 0};
    return copy_processes(&gpu, processes, found, count, out);
}

nvmlReturn_t NEWEST(nvmlDeviceGetGraphicsRunningProcesses)(nvmlDevice_t handle, unsigned *count,
                                                           nvmlProcessInfo_t *out) {
    LOOK_UP(handle, gpu);
    Process desktop = {gpu.graphics_pid, gpu.graphics_mib * MIB};
    return copy_processes(&gpu, &desktop, gpu.graphics_pid != 0, count, out);
}

/* Topology */

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t first, nvmlDevice_t second,
                                                 nvmlGpuTopologyLevel_t *level) {
    LOOK_UP(first, one);
    LOOK_UP(second, other);
    *level = one.numa_node == other.numa_node ? NVML_TOPOLOGY_NODE : NVML_TOPOLOGY_SYSTEM;
    return NVML_SUCCESS;
}

static const char *link_peer(const Gpu *gpu, unsigned link) {
    const char *peer = gpu->nvlinks[0] ? gpu->nvlinks : NULL;
    while (peer && link--)
        if ((peer = strchr(peer, ' '))) peer++;
    return peer;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t handle, unsigned link, nvmlEnableState_t *up) {
    LOOK_UP(handle, gpu);
    if (!gpu.nvlinks[0]) return NVML_ERROR_NOT_SUPPORTED;
    *up = NVML_FEATURE_ENABLED;
    return link_peer(&gpu, link) ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t handle, unsigned link,
                                                 nvmlPciInfo_t *pci) {
    LOOK_UP(handle, gpu);
    const char *peer = link_peer(&gpu, link);
    return peer ? describe_address(peer, pci) : NVML_ERROR_INVALID_ARGUMENT;
}
