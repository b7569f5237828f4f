/* A simulated libnvidia-ml.so.1. With -DOLD_DRIVER it lacks the calls that driver 470 lacks. */
#include "state.h"
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <sys/param.h>

static int starts;
static int visible[MAX_GPUS], visible_count;
static int attached[MAX_GPUS]; /* By file number: the GPU's descriptor, until the shutdown. */

/* A handle is the device's number plus one. So an instance's is reused by the next at its place. */
#define NUMBER_OF(handle) ((int)(long)(handle) - 1)

static nvmlReturn_t look_up(nvmlDevice_t handle, Gpu *gpu, const char *call) {
    if (!starts) return NVML_ERROR_UNINITIALIZED;
    if (!read_gpu(NUMBER_OF(handle), gpu)) return NVML_ERROR_INVALID_ARGUMENT;
    while (gpu->hangs) pause();
    return gpu->failing_call[0] && strstr(call, gpu->failing_call) ? gpu->call_error : gpu->error;
}

#define LOOK_UP(handle, gpu)                                     \
    Gpu gpu;                                                     \
    nvmlReturn_t gpu##_status = look_up(handle, &gpu, __func__); \
    if (gpu##_status) return gpu##_status

/* For the calls that take no instance's handle. */
#define LOOK_UP_WHOLE(handle, gpu) \
    LOOK_UP(handle, gpu);          \
    if (is_instance(&gpu)) return NVML_ERROR_INVALID_ARGUMENT

static void attach(int number, const Gpu *gpu) {
    if (!attached[number]) attached[number] = open_gpu(gpu);
}

static nvmlReturn_t copy_text(char *out, unsigned room, const char *text) {
    bool fits = (unsigned)snprintf(out, room, "%s", text) < room;
    return fits ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

/* The driver */

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    Driver driver;
    if (!read_driver(&driver)) return NVML_ERROR_DRIVER_NOT_LOADED;
    while (driver.hangs) pause();
    if (driver.error) return driver.error;
    Gpu gpu;
    visible_count = 0;
    for (int number = 0; number < MAX_GPUS && read_gpu(number, &gpu); number++) {
        if (!driver.counts_all && !may_open(&gpu)) continue;
        visible[visible_count++] = number;
        if (driver.attaches_all) attach(number, &gpu);
    }
    starts++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

/* PyTorch counts GPUs through the name without a version, which nvml.h would rename. */
#undef nvmlInit
nvmlReturn_t nvmlInit(void) { return nvmlInitWithFlags(0); }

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
    Driver driver = {0};
    char text[32];
    read_driver(&driver);
    snprintf(text, sizeof text, "%d.00.00", driver.version);
    return copy_text(out, room, text);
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
    return copy_text(out, room, gpu.nvml_uuid[0] ? gpu.nvml_uuid : gpu.uuid);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *out, unsigned room) {
    LOOK_UP(handle, gpu);
    if (is_instance(&gpu)) strcat(strcat(gpu.model, " MIG "), gpu.profile);
    return copy_text(out, room, gpu.model);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t handle, unsigned *minor) {
    LOOK_UP_WHOLE(handle, gpu);
    *minor = gpu.minor;
    return NVML_SUCCESS;
}

/* nvml.h does not say that this takes an instance's handle. */
nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t handle, int *major, int *minor) {
    LOOK_UP_WHOLE(handle, gpu);
    *major = gpu.capability / 10;
    *minor = gpu.capability % 10;
    return gpu.capability ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

static nvmlReturn_t describe_address(const char *bus_id, nvmlPciInfo_t *pci) {
    memset(pci, 0, sizeof *pci);
    sscanf(bus_id, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    snprintf(pci->busId, sizeof pci->busId, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t handle, nvmlPciInfo_t *pci) {
    LOOK_UP_WHOLE(handle, gpu);
    return describe_address(gpu.bus_id, pci);
}

/* Modes and health */

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t handle, nvmlComputeMode_t *mode) {
    LOOK_UP(handle, gpu);
    *mode = gpu.compute_mode;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDisplayActive(nvmlDevice_t handle, nvmlEnableState_t *active) {
    LOOK_UP_WHOLE(handle, gpu);
    *active = gpu.display;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t handle, unsigned *current, unsigned *pending) {
    LOOK_UP_WHOLE(handle, gpu);
    *current = gpu.mig;
    *pending = gpu.mig_change_pending ? !gpu.mig : gpu.mig;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t handle, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *count) {
    LOOK_UP(handle, gpu);
    if (gpu.ecc_errors < 0 || (gpu.mig && !is_instance(&gpu))) return NVML_ERROR_NOT_SUPPORTED;
    *count = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED ? gpu.ecc_errors : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t handle, unsigned *corrected,
                                       unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    LOOK_UP_WHOLE(handle, gpu);
    if (gpu.mig) return NVML_ERROR_NOT_SUPPORTED;
    *corrected = *uncorrected = 0;
    *pending = gpu.remap_pending;
    *failed = gpu.remap_failed;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRetiredPagesPendingStatus(nvmlDevice_t handle,
                                                    nvmlEnableState_t *pending) {
    LOOK_UP_WHOLE(handle, gpu);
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
    LOOK_UP_WHOLE(handle, gpu);
    *fabric = (nvmlGpuFabricInfo_t){.state = gpu.fabric_state, .status = gpu.fabric_status};
    return NVML_SUCCESS;
}
#endif

nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t handle, nvmlEnableState_t *mode) {
    LOOK_UP_WHOLE(handle, gpu);
    *mode = !gpu.no_persistence;
    return NVML_SUCCESS;
}

/* Drivers before 565 have no recovery action. Each field has a status of its own. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t handle, int count, nvmlFieldValue_t *fields) {
    LOOK_UP_WHOLE(handle, gpu);
    bool is_uncontained = gpu.ecc_errors > 0 && !gpu.ecc_contained;
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        bool is_known = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION && has_version(565);
        field->nvmlReturn = is_known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        /* The value of a field that has failed is undefined. */
        field->value.uiVal = !is_known ? 0xDEAD : gpu.recovery_action ?: is_uncontained;
    }
    return NVML_SUCCESS;
}

/* Events. Only Xids are simulated. */

struct nvmlEventSet_st {
    FILE *events;
    long since[MAX_GPUS]; /* By GPU: one more than the file's length at its registration. */
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    if (!starts) return NVML_ERROR_UNINITIALIZED;
    *set = calloc(1, sizeof **set);
    return ((*set)->events = fopen(NODE "/events", "re")) ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    fclose(set->events);
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t handle, unsigned long long *types) {
    LOOK_UP_WHOLE(handle, gpu);
    *types = gpu.no_events ? nvmlEventTypeNone : nvmlEventTypeXidCriticalError;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t handle, unsigned long long types,
                                      nvmlEventSet_t set) {
    LOOK_UP_WHOLE(handle, gpu);
    if (gpu.no_events || types != nvmlEventTypeXidCriticalError) return NVML_ERROR_NOT_SUPPORTED;
    struct stat file;
    fstat(fileno(set->events), &file);
    set->since[gpu.number] = file.st_size + 1;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned ms) {
    for (unsigned waited = 0;; waited += 10, usleep(10000)) {
        unsigned number, xid, instance;
        clearerr(set->events);
        while (fscanf(set->events, "%u %u %u", &number, &xid, &instance) == 3) {
            if (!set->since[number] || ftell(set->events) < set->since[number]) continue;
            if (instance != ~0u && geteuid()) continue; /* Only root hears of an instance's. */
            *event = (nvmlEventData_t){(nvmlDevice_t)(number + 1L), nvmlEventTypeXidCriticalError,
                                       xid, instance, ~0u};
            return NVML_SUCCESS;
        }
        Gpu gpu;
        for (number = 0; number < MAX_GPUS; number++)
            if (set->since[number] && read_gpu(number, &gpu) && gpu.error) return gpu.error;
        if (waited >= ms) return NVML_ERROR_TIMEOUT;
    }
}

/* Load */

/* The driver's buffer of utilisation has one sample here: the last burst of work. */
nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t handle, nvmlSamplingType_t type,
                                  unsigned long long last_seen, nvmlValueType_t *value_type,
                                  unsigned *count, nvmlSample_t *samples) {
    LOOK_UP_WHOLE(handle, gpu);
    if (gpu.mig || type != NVML_GPU_UTILIZATION_SAMPLES) return NVML_ERROR_NOT_SUPPORTED;
    if ((unsigned long long)gpu.burst_time <= last_seen) return NVML_ERROR_NOT_FOUND;
    *value_type = NVML_VALUE_TYPE_UNSIGNED_INT;
    *count = 1;
    if (samples) samples[0] = (nvmlSample_t){gpu.burst_time, {.uiVal = 50}};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t handle, nvmlUtilization_t *rates) {
    LOOK_UP(handle, gpu);
    if (gpu.mig) return NVML_ERROR_NOT_SUPPORTED;
    *rates = (nvmlUtilization_t){.gpu = gpu.utilization};
    Process processes[MAX_PROCESSES];
    for (int i = list_processes(&gpu, processes); i--;)
        if (processes[i].works) rates->gpu = 100;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetEncoderUtilization(nvmlDevice_t handle, unsigned *percent, unsigned *us) {
    LOOK_UP_WHOLE(handle, gpu);
    *percent = gpu.video;
    *us = 167000;
    return gpu.mig ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDecoderUtilization(nvmlDevice_t handle, unsigned *percent, unsigned *us) {
    return nvmlDeviceGetEncoderUtilization(handle, percent, us);
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t handle, unsigned long long *energy) {
    LOOK_UP_WHOLE(handle, gpu);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *energy = gpu.watts * (now.tv_sec * 1000ULL + now.tv_nsec / 1000000);
    return gpu.watts ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t handle, unsigned int *milliwatts) {
    LOOK_UP_WHOLE(handle, gpu);
    *milliwatts = 1000 * gpu.watts;
    return gpu.watts ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t handle, nvmlTemperatureSensors_t sensor,
                                      unsigned int *celsius) {
    LOOK_UP_WHOLE(handle, gpu);
    if (sensor != NVML_TEMPERATURE_GPU) return NVML_ERROR_INVALID_ARGUMENT;
    *celsius = gpu.celsius;
    return gpu.celsius ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

#ifdef OLD_DRIVER
#define RESERVED_COUNTS_AS_USED 0
#else
#define RESERVED_COUNTS_AS_USED 1
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t handle, nvmlMemory_v2_t *memory) {
    LOOK_UP(handle, gpu);
    if (gpu.no_totals && !is_instance(&gpu)) return NVML_ERROR_NO_PERMISSION;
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
    if (gpu.no_totals && !is_instance(&gpu)) return NVML_ERROR_NO_PERMISSION;
    if (gpu.no_memory_figures) return NVML_ERROR_NOT_SUPPORTED;
    memory->total = gpu.total_mib * MIB;
    memory->used = used_bytes(&gpu) + RESERVED_COUNTS_AS_USED * gpu.reserved_mib * MIB;
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

static nvmlReturn_t copy_processes(const Gpu *gpu, const Process *processes, unsigned found,
                                   unsigned *count, nvmlProcessInfo_t *out) {
    if (gpu->no_totals && !is_instance(gpu)) return NVML_ERROR_NO_PERMISSION;
    if (gpu->no_process_list) return NVML_ERROR_NOT_SUPPORTED;
    unsigned room = *count;
    *count = found;
    if (found > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < found; i++) {
        unsigned long long bytes = gpu->no_memory_figures ? ~0ULL : processes[i].bytes;
        out[i] = (nvmlProcessInfo_t){processes[i].pid + gpu->pid_offset, bytes,
                                     processes[i].gpu_instance, processes[i].compute_instance};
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
    if (gpu.phantom_pid) processes[found++] = (Process){gpu.phantom_pid, 0, ~0u, ~0u};
    return copy_processes(&gpu, processes, found, count, out);
}

nvmlReturn_t NEWEST(nvmlDeviceGetGraphicsRunningProcesses)(nvmlDevice_t handle, unsigned *count,
                                                           nvmlProcessInfo_t *out) {
    LOOK_UP(handle, gpu);
    Process desktop = {gpu.graphics_pid, gpu.graphics_mib * MIB, ~0u, ~0u};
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

/* MIG */

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t handle, unsigned *count) {
    LOOK_UP_WHOLE(handle, gpu);
    *count = gpu.mig ? MAX_INSTANCES : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t handle, unsigned place,
                                                 nvmlDevice_t *out) {
    LOOK_UP_WHOLE(handle, gpu);
    if (place >= MAX_INSTANCES) return NVML_ERROR_INVALID_ARGUMENT;
    Gpu instance;
    if (!read_gpu(INSTANCE_NUMBER(gpu.number, place), &instance) || !may_open(&instance))
        return NVML_ERROR_NOT_FOUND;
    *out = (nvmlDevice_t)(instance.number + 1L);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t handle, unsigned *id) {
    LOOK_UP(handle, gpu);
    *id = gpu.gpu_instance;
    return is_instance(&gpu) ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t handle, unsigned *id) {
    LOOK_UP(handle, gpu);
    *id = gpu.compute_instance;
    return is_instance(&gpu) ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t handle, nvmlDeviceAttributes_t *attributes) {
    LOOK_UP(handle, gpu);
    unsigned own, all;
    if (!is_instance(&gpu)) return NVML_ERROR_NOT_SUPPORTED;
    if (sscanf(gpu.profile, "%uc.%ug", &own, &all) != 2) all = own;
    *attributes = (nvmlDeviceAttributes_t){.gpuInstanceSliceCount = all,
                                           .computeInstanceSliceCount = own,
                                           .memorySizeMB = gpu.total_mib};
    return NVML_SUCCESS;
}

/* A limit on a cgroup's memory. Only the hard limit has an effect here. */

#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t handle, nvmlSetMemoryLimits_v1_t *limits) {
    if (!has_version(615)) return NVML_ERROR_FUNCTION_NOT_FOUND;
    LOOK_UP_WHOLE(handle, gpu);
    if (geteuid()) return NVML_ERROR_NO_PERMISSION;
    if (limits->softLimit > limits->hardLimit) return NVML_ERROR_INVALID_ARGUMENT;
    char path[PATH_MAX];
    snprintf(path, sizeof path, NODE "/limits/%s", gpu.uuid);
    FILE *file = access(limits->nameSpace, F_OK) ? NULL : fopen(path, "ae");
    if (!file) return NVML_ERROR_OPERATING_SYSTEM;
    fprintf(file, "%llu %s\n", limits->hardLimit, limits->nameSpace);
    fclose(file);
    return NVML_SUCCESS;
}
#endif

/* What Slurm's AutoDetect=nvml needs besides */

nvmlReturn_t nvmlSystemGetNVMLVersion(char *out, unsigned room) {
    return copy_text(out, room, "13.580.00.00");
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t handle, unsigned words, unsigned long *cpus) {
    LOOK_UP(handle, gpu);
    memset(cpus, 0, words * sizeof *cpus);
    for (long cpu = MIN(sysconf(_SC_NPROCESSORS_ONLN), 64L * words); cpu--;) cpus[cpu / 64] |= 1UL << cpu % 64;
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
