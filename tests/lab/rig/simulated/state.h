/* The state that the simulated NVML and CUDA libraries share. driver.py writes it.
 *
 *   /run/lab/node/driver             "key value" lines for the whole driver; absent: not loaded
 *   /run/lab/node/gpus/N             "key value" lines for the GPU that NVML counts as N
 *   /run/lab/node/gpus/N.P           the same for its MIG instance at place P
 *   /run/lab/node/contexts/UUID/PID  the bytes that process PID uses on that GPU or instance
 *   /run/lab/node/limits/UUID        lines of "BYTES CGROUP": the memory that a cgroup may use there
 *   /run/lab/node/events             lines of "N XID GPU_INSTANCE": every Xid so far
 *   /run/lab/node/dev/nvidiaMINOR    open in each process that NVML or CUDA has attached to it
 *
 * Files are read on every call, so a test can inject a fault at any time. A context file counts
 * while it is locked: the kernel ends it with its process, whatever the signal. While it is
 * executable, its process is taken to be running kernels.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define NODE "/run/lab/node"
#define MAX_GPUS 64
#define MAX_INSTANCES 7
#define MAX_PROCESSES 256
#define MIB (1ULL << 20)

/* A device's number is its GPU's N. An instance's has its place, plus one, above that. */
#define PLACE_SHIFT 8
#define INSTANCE_NUMBER(number, place) ((number) | ((place) + 1) << PLACE_SHIFT)
#define GPU_NUMBER(number) ((number) & ((1 << PLACE_SHIFT) - 1))
#define PLACE(number) (((number) >> PLACE_SHIFT) - 1)

/* Each field is explained on SimulatedGpu or SimulatedInstance in driver.py. */
typedef struct {
    char uuid[48], nvml_uuid[48], cuda_uuid[48], bus_id[24], cuda_bus_id[24], model[64];
    char nvlinks[512], failing_call[64];
    long minor, total_mib, reserved_mib, unlisted_mib, context_mib, context_ms, speed, numa_node;
    long compute_mode, utilization, display, graphics_pid, graphics_mib, phantom_pid, watts;
    long error, hangs, ecc_errors, remap_failed, mig, no_memory_figures, no_process_list;
    long call_error, no_persistence, wake_ms, mig_change_pending, remap_pending;
    long retirement_pending, double_bit_pages, fabric_state, fabric_status, pid_offset;
    long gpu_instance, compute_instance, no_totals, celsius, capability;
    long recovery_action, ecc_contained, no_events, no_context, burst_time, video;
    char profile[32];
    int number;
} Gpu;

typedef struct {
    int error, hangs, attaches_all, counts_all, version;
} Driver;

typedef struct {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
    bool works;
} Process;

static bool read_driver(Driver *driver) {
    FILE *file = fopen(NODE "/driver", "re");
    if (!file) return false;
    int read = fscanf(file, "error %d hangs %d attaches_all %d counts_all %d version %d",
                      &driver->error, &driver->hangs, &driver->attaches_all, &driver->counts_all,
                      &driver->version);
    fclose(file);
    return read == 5;
}

static bool has_version(int least) {
    Driver driver;
    return read_driver(&driver) && driver.version >= least;
}

static bool is_instance(const Gpu *gpu) { return gpu->profile[0]; }

/* Reads a GPU or an instance. An instance is its GPU, with its own lines on top. */
static bool read_gpu(int number, Gpu *gpu) {
    char path[PATH_MAX], key[32], value[512];
    memset(gpu, 0, sizeof *gpu);
    if (PLACE(number) < 0) snprintf(path, sizeof path, NODE "/gpus/%d", number);
    else if (!read_gpu(GPU_NUMBER(number), gpu) || !gpu->mig) return false;
    else snprintf(path, sizeof path, NODE "/gpus/%d.%d", GPU_NUMBER(number), PLACE(number));
    FILE *file = fopen(path, "re");
    if (!file) return false;
    gpu->number = number;
    while (fscanf(file, "%31s %511[^\n]", key, value) == 2) {
#define TEXT(field) if (!strcmp(key, #field)) strncpy(gpu->field, value, sizeof gpu->field - 1)
#define NUMBER(field) if (!strcmp(key, #field)) gpu->field = atol(value)
        TEXT(uuid); TEXT(bus_id); TEXT(cuda_bus_id); TEXT(model); TEXT(nvlinks);
        NUMBER(minor); NUMBER(total_mib); NUMBER(reserved_mib); NUMBER(unlisted_mib);
        NUMBER(context_mib); NUMBER(context_ms); NUMBER(speed); NUMBER(numa_node);
        NUMBER(compute_mode); NUMBER(utilization); NUMBER(display); NUMBER(graphics_pid);
        NUMBER(graphics_mib); NUMBER(phantom_pid); NUMBER(error); NUMBER(hangs);
        NUMBER(ecc_errors); NUMBER(remap_failed); NUMBER(mig); NUMBER(no_memory_figures);
        NUMBER(no_process_list); NUMBER(watts); NUMBER(celsius); NUMBER(capability);
        TEXT(nvml_uuid); TEXT(cuda_uuid); TEXT(failing_call); NUMBER(call_error);
        NUMBER(no_persistence); NUMBER(wake_ms); NUMBER(mig_change_pending); NUMBER(remap_pending);
        NUMBER(retirement_pending); NUMBER(double_bit_pages); NUMBER(fabric_state);
        NUMBER(fabric_status); NUMBER(pid_offset); NUMBER(no_totals);
        NUMBER(recovery_action); NUMBER(ecc_contained); NUMBER(no_events); NUMBER(no_context);
        NUMBER(burst_time); NUMBER(video);
        TEXT(profile); NUMBER(gpu_instance); NUMBER(compute_instance);
    }
    fclose(file);
    return true;
}

/* The lab's device nodes have no driver behind them: only a refusal means anything. */
static bool may_open_file(const char *stem, long number, int flags) {
    char path[64];
    snprintf(path, sizeof path, "%s%ld", stem, number);
    int fd = open(path, flags | O_CLOEXEC);
    if (fd < 0) return errno != EPERM && errno != EACCES;
    close(fd);
    return true;
}

/* An instance also needs the capability files of its GPU instance and of its compute instance. */
static bool may_open(const Gpu *gpu) {
    if (!may_open_file("/dev/nvidia", gpu->minor, O_RDWR)) return false;
    if (!is_instance(gpu)) return true;
    const char *stem = "/dev/nvidia-caps/nvidia-cap";
    long first = 3 + 135 * gpu->minor + 9 * gpu->gpu_instance;
    return may_open_file(stem, first, O_RDONLY) &&
           may_open_file(stem, first + 1 + gpu->compute_instance, O_RDONLY);
}

static bool is_locked(int fd) {
    struct flock lock = {.l_type = F_WRLCK};
    return !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

/* Attaches this process to the GPU, until the descriptor is closed. Without persistence mode, a GPU
 * that nobody has open must wake first. The driver wakes one GPU at a time. */
static int open_gpu(const Gpu *gpu) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, NODE "/dev/nvidia%ld", gpu->minor);
    int fd = open(path, O_RDONLY | O_CLOEXEC), gate = open(NODE "/dev", O_RDONLY | O_CLOEXEC);
    if (gpu->no_persistence && !is_locked(fd)) {
        flock(gate, LOCK_EX);
        if (!is_locked(fd)) usleep(gpu->wake_ms * 1000);
    }
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK});
    close(gate);
    return fd;
}

/* Adds the device's own processes to the first `count`, and returns the new count. */
static int add_processes(const Gpu *gpu, Process *processes, int count) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, NODE "/contexts/%s", gpu->uuid);
    DIR *folder = opendir(path);
    if (!folder) return count;
    for (struct dirent *entry; count < MAX_PROCESSES - 1 && (entry = readdir(folder));) {
        if (entry->d_name[0] == '.') continue;
        int fd = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (fd < 0) continue;
        if (is_locked(fd)) {
            Process *process = &processes[count++];
            struct stat file;
            process->works = !fstat(fd, &file) && file.st_mode & S_IXUSR;
            process->pid = atol(entry->d_name);
            process->gpu_instance = is_instance(gpu) ? gpu->gpu_instance : ~0u;
            process->compute_instance = is_instance(gpu) ? gpu->compute_instance : ~0u;
            if (pread(fd, &process->bytes, sizeof process->bytes, 0) <= 0) process->bytes = 0;
        }
        close(fd);
    }
    closedir(folder);
    return count;
}

/* A GPU's processes include those of its instances. */
static int list_processes(const Gpu *gpu, Process *processes) {
    int count = add_processes(gpu, processes, 0);
    Gpu instance;
    for (int place = 0; gpu->mig && !is_instance(gpu) && place < MAX_INSTANCES; place++)
        if (read_gpu(INSTANCE_NUMBER(gpu->number, place), &instance))
            count = add_processes(&instance, processes, count);
    return count;
}

/* Memory belongs to a GPU instance, so its compute instances all show the same figure. */
static unsigned long long used_bytes(const Gpu *gpu) {
    Process processes[MAX_PROCESSES];
    Gpu whole = *gpu;
    if (is_instance(gpu)) read_gpu(GPU_NUMBER(gpu->number), &whole);
    unsigned long long sum = (gpu->unlisted_mib + gpu->graphics_mib) * MIB;
    for (int i = list_processes(&whole, processes); i--;)
        if (!is_instance(gpu) || processes[i].gpu_instance == gpu->gpu_instance)
            sum += processes[i].bytes;
    return sum;
}

static unsigned long long free_bytes(const Gpu *gpu) {
    return (gpu->total_mib - gpu->reserved_mib) * MIB - used_bytes(gpu);
}
