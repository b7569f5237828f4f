/* A simulated libnvidia-ml.so.1. With -DOLD_DRIVER it lacks the calls that driver 470 lacks. */
#include "state.h"
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <sys/param.h>

static int starts;
static int visible[MAX_GPUS], visible_count;
static int attached[MAX_GPUS]; /* By file number: the GPU's descriptor, until the shutdown. */

/* A handle is the GPU's file number plus one. A MIG instance's has its own number, from 1, above that. */
#define INSTANCE_SHIFT 8
#define FILE_NUMBER(handle) (((long)(handle) & ((1 << INSTANCE_SHIFT) - 1)) - 1)
#define INSTANCE(handle) ((int)((long)(handle) >> INSTANCE_SHIFT))

static nvmlReturn_t look_up(nvmlDevice_t handle, Gpu *gpu, const char *call) {
    if (!starts) return NVML_ERROR_UNINITIALIZED;
    if (!read_gpu(FILE_NUMBER(handle), gpu)) return NVML_ERROR_INVALID_ARGUMENT;
    while (gpu->hangs) pause();
    return gpu->failing_call[0] && strstr(call, gpu->failing_call) ? gpu->call_error : gpu->error;
}

#define LOOK_UP(handle, gpu)                                     \
    Gpu gpu;                                                     \
    nvmlReturn_t gpu##_status = look_up(handle, &gpu, __func__); \
    if (gpu##_status) return gpu##_status

static void attach(int number, const Gpu *gpu) {
    if (!attached[number]) attached[number] = open_gpu(gpu);
}

static nvmlReturn_t copy_text(char *out, unsigned room, const char *text) {
    bool fits = (unsigned)snprintf(out, room, "%s", text) < room;
    return fits ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

/* The driver */

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    int error = 0, hangs = 0, attaches_all = 0, counts_all = 0;
    FILE *file = fopen(NODE "/driver", "re");
    if (!file) return NVML_ERROR_DRIVER_NOT_LOADED;
    const char *format = "error %d hangs %d attaches_all %d counts_all %d";
    if (fscanf(file, format, &error, &hangs, &attaches_all, &counts_all) != 4)
        error = NVML_ERROR_UNKNOWN;
    fclose(file);
    while (hangs) pause();
    if (error) return error;
    Gpu gpu;
    visible_count = 0;
    for (int number = 0; number < MAX_GPUS && read_gpu(number, &gpu); number++) {
        if (!counts_all && !may_open(&gpu)) continue;
        visible[visible_count++] = number;
        if (attaches_all) attach(number, &gpu);
    }
    starts++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) {
    if (!starts) return NVML_ERROR_UNINITIALIZED;
    if (--starts) return NVML_SUCCESS;
    for (int number = 0; number < MAX_GPUS; number++)
        if (attached[number]) close(attached[number]);
    memset(attached, 0, sizeof attached);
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
    if (!may_open(&gpu)) return NVML_ERROR_NO_PERMISSION;
    attach(visible[index], &gpu);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *handle) {
    Gpu gpu;
    for (int index = 0; index < visible_count; index++)
        if (read_gpu(visible[index], &gpu) && !strcasecmp(gpu.bus_id, bus_id))
            return nvmlDeviceGetHandleByIndex_v2(index, handle);
    return NVML_ERROR_NOT_FOUND;
}

/* Identity */

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *out, unsigned room) {
    LOOK_UP(handle, gpu);
    if (INSTANCE(handle)) snprintf(gpu.nvml_uuid, sizeof gpu.nvml_uuid, "MIG-%d%.35s", INSTANCE(handle), gpu.uuid + 5);
    return copy_text(out, room, gpu.nvml_uuid[0] ? gpu.nvml_uuid : gpu.uuid);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *out, unsigned room) {
    LOOK_UP(handle, gpu);
    if (INSTANCE(handle)) strcat(gpu.model, " MIG 1g.5gb");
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
    *current = gpu.mig;
    *pending = gpu.mig_change_pending ? !gpu.mig : gpu.mig;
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
    *corrected = *uncorrected = 0;
    *pending = gpu.remap_pending;
    *failed = gpu.remap_failed;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRetiredPagesPendingStatus(nvmlDevice_t handle,
                                                    nvmlEnableState_t *pending) {
    LOOK_UP(handle, gpu);
    *pending = gpu.retirement_pending;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRetiredPages(nvmlDevice_t handle, nvmlPageRetirementCause_t cause,
                                       unsigned *count, unsigned long long *addresses) {
    LOOK_UP(handle, gpu);
    unsigned room = *count;
    *count = cause == NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR ? gpu.double_bit_pages : 0;
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned page = 0; page < *count; page++) addresses[page] = (page + 1) << 16;
    return NVML_SUCCESS;
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t handle, nvmlGpuFabricInfo_t *fabric) {
    LOOK_UP(handle, gpu);
    *fabric = (nvmlGpuFabricInfo_t){.state = gpu.fabric_state, .status = gpu.fabric_status};
    return NVML_SUCCESS;
}
#endif

nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t handle, nvmlEnableState_t *mode) {
    LOOK_UP(handle, gpu);
    *mode = !gpu.no_persistence;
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
        out[i] = (nvmlProcessInfo_t){processes[i].pid + gpu->pid_offset, bytes, ~0u, ~0u};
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

/* Anything that is no GPU of this node is a switch. */
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t handle, unsigned link,
                                                 nvmlIntNvLinkDeviceType_t *type) {
    LOOK_UP(handle, gpu);
    const char *peer = link_peer(&gpu, link);
    if (!peer) return NVML_ERROR_INVALID_ARGUMENT;
    *type = NVML_NVLINK_DEVICE_TYPE_SWITCH;
    Gpu other;
    for (int number = 0; read_gpu(number, &other); number++)
        if (!strncmp(peer, other.bus_id, strlen(other.bus_id))) *type = NVML_NVLINK_DEVICE_TYPE_GPU;
    return NVML_SUCCESS;
}

/* What Slurm's AutoDetect=nvml needs besides. CUDA does not know these MIG instances. */

nvmlReturn_t nvmlSystemGetNVMLVersion(char *out, unsigned room) {
    return copy_text(out, room, "13.580.00.00");
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t handle, unsigned words, unsigned long *cpus) {
    LOOK_UP(handle, gpu);
    memset(cpus, 0, words * sizeof *cpus);
    for (long cpu = MIN(sysconf(_SC_NPROCESSORS_ONLN), 64L * words); cpu--;) cpus[cpu / 64] |= 1UL << cpu % 64;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t handle, unsigned *count) {
    LOOK_UP(handle, gpu);
    *count = gpu.mig ? 7 : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t handle, unsigned index,
                                                 nvmlDevice_t *instance) {
    LOOK_UP(handle, gpu);
    if (index >= gpu.mig_instances) return NVML_ERROR_NOT_FOUND;
    *instance = (nvmlDevice_t)((long)handle | (index + 1L) << INSTANCE_SHIFT);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t instance, unsigned *id) {
    *id = INSTANCE(instance);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t instance, unsigned *id) {
    *id = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t instance, nvmlDeviceAttributes_t *attributes) {
    *attributes = (nvmlDeviceAttributes_t){
        .gpuInstanceSliceCount = 1, .computeInstanceSliceCount = 1, .memorySizeMB = 4864};
    return NVML_SUCCESS;
}

/* The symbol is named apart from the function, whose declaration in nvml.h has other arguments. */
#define NOT_SUPPORTED(call)                           \
    nvmlReturn_t without_##call(void) __asm__(#call); \
    nvmlReturn_t without_##call(void) { return NVML_ERROR_NOT_SUPPORTED; }

NOT_SUPPORTED(nvmlDeviceGetApplicationsClock)
NOT_SUPPORTED(nvmlDeviceSetApplicationsClocks)
NOT_SUPPORTED(nvmlDeviceResetApplicationsClocks)
NOT_SUPPORTED(nvmlDeviceGetSupportedGraphicsClocks)
NOT_SUPPORTED(nvmlDeviceGetSupportedMemoryClocks)
NOT_SUPPORTED(nvmlDeviceGetProcessUtilization)
