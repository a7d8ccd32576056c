/* Checking the machine, and saying what to change. */
#include "api/plan/planning.h"
#include "api/plan/probe_file.h"
#include "base/file.h"
#include "base/os/os.h"
#include "hub/environment.h"
#include "plan/probe.h"
#include "sluice_discovery.h"
#include "store/io/reader.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

/* Below these, advice is due. A SATA drive reads 0.55 GB/s, four lanes of PCIe 3 carry 3.9, and a large model
 * takes 20 GB. */
static const double SLOW_DISK = 0.8e9, SLOW_LINK = 4e9;
static const uint64_t LITTLE_MEMORY = GIB, LITTLE_SPACE = 20 * GIB;

struct checkup {
    const sl_engine_options *options;
    void (*visit)(void *context, const sl_finding *finding);
    void *context;
};

static double gibibytes(uint64_t bytes)
{
    return (double)bytes / (double)GIB;
}

__attribute__((format(printf, 5, 6))) static void report(const struct checkup *checkup, const char *topic,
                                                         double figure, const char *advice,
                                                         const char *format, ...)
{
    char summary[sizeof(sl_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(summary, sizeof summary, format, arguments);
    va_end(arguments);
    checkup->visit(checkup->context, &(sl_finding){topic, summary, advice, figure});
}

/* An error's message has the cause, a semicolon and the remedy. They become the summary and the advice. */
static void report_error(const struct checkup *checkup, const char *topic, const sl_error *error)
{
    const char *split = strrchr(error->message, ';');
    int length = split ? (int)(split - error->message) : (int)strlen(error->message);
    report(checkup, topic, NAN, split && split[1] ? split + 2 : "try again", "%.*s", length, error->message);
}

static void check_cpu(const struct checkup *checkup, const struct machine *machine)
{
    const char *kernels = cpu_kernels(checkup->options->kernels, &(sl_error){0});
    unsigned threads = checkup->options->threads, cores = os_core_count();
    const char *advice = NULL;
    if (strcmp(kernels, "reference") == 0)
        advice = "these kernels are many times slower than those for AVX2, AVX-512 or NEON with dot "
                 "products; in a virtual machine, pass the host's CPU through";
    else if (threads > cores)
        advice = "threads that share a core hold up the others; leave out --threads";
    else if (machine_was_busy(machine))
        advice = "other programs are using these cores; close them, or leave them some with --threads";
    double weights = 1 / linear_cost_at(machine->cpu.matmul[DTYPE_Q4_K], 1);
    report(checkup, "cpu", threads, advice,
           "%u thread%s on %u usable core%s, %s kernels, %.1f GB/s of Q4_K weights", threads,
           threads == 1 ? "" : "s", cores, cores == 1 ? "" : "s", kernels,
           weights * dtypes[DTYPE_Q4_K].block_bytes / dtypes[DTYPE_Q4_K].block_length / 1e9);
}

static void check_memory(const struct checkup *checkup)
{
    uint64_t usable = os_available_memory();
    struct system_memory system = os_system_memory();
    bool confined = usable < system.available - system.available / 16;
    const char *advice = NULL;
    if (confined && usable < system.available / 2)
        advice =
            "more memory means fewer reads; raise the container's or the service's limit, as with docker "
            "run --memory or systemd's MemoryMax";
    else if (usable < LITTLE_MEMORY || usable < system.total / 4)
        advice = "more memory means fewer reads; close other programs";
    report(checkup, "memory", (double)usable, advice, "%.1f GiB of %.1f GiB can be used%s", gibibytes(usable),
           gibibytes(system.total), confined ? ", under a cgroup's limit" : "");
}

static void check_huge_pages(const struct checkup *checkup)
{
#define HUGE_PAGES "/sys/kernel/mm/transparent_hugepage/enabled"
    char line[64];
    FILE *file = fopen(HUGE_PAGES, "re");
    if (file && fgets(line, sizeof line, file)) {
        bool off = strstr(line, "[never]");
        report(checkup, "huge_pages", NAN,
               off ? "small pages slow both reads and arithmetic; as root, write madvise to " HUGE_PAGES
                   : NULL,
               off ? "switched off" : "on");
    }
    if (file)
        fclose(file);
}

static void check_disk(const struct checkup *checkup, const struct probe_file *file, struct disk_speeds disk)
{
    report(checkup, "disk", disk.alone,
           disk.alone < SLOW_DISK
               ? "a model that does not fit in memory goes at the disk's pace; keep it on an NVMe "
                 "drive, and point HF_HOME there"
               : NULL,
           "%.2f GB/s, and %.2f GB/s while all threads compute, reading %s", disk.alone / 1e9,
           disk.together / 1e9,
           file->is_temporary ? "a temporary file, which a cache may flatter" : path_name(file->file.path));
}

static void check_direct(const struct checkup *checkup, const struct catalog_file *file)
{
    struct direct_file direct = file_open_direct(file->path, file->fd);
    const char *problem = NULL;
    if (direct.is_remote)
        problem = "reads cross a slow bridge, as to /mnt/c under WSL";
    else if (direct.fd < 0)
        problem = "the file system has none, so reads are copied through the page cache";
    else if (direct.may_cache)
        problem = "the file system accepts it, but may cache reads beyond the budget";
    report(checkup, "direct_io", NAN,
           problem ? "keep models on a local file system, such as ext4 or XFS" : NULL, "%s",
           problem ? problem : "works");
    if (direct.fd >= 0)
        close(direct.fd);
}

static void keep_notice(void *last, const char *line)
{
    error_set(last, SL_ERROR_IO, "%s", line);
}

/* The reader tries io_uring with a real read. If it falls back to threads, its last notice says why. */
static void check_uring(const struct checkup *checkup, const struct catalog_file *file)
{
    sl_error last = {0};
    sl_observer listener = {.context = &last, .notice = keep_notice};
    struct source *disk = reader_open(file, 1, (struct reader_options){.observer = &listener}, &last);
    if (!disk) {
        report_error(checkup, "io_uring", &last);
        return;
    }
    if (strncmp(disk->name, "uring", strlen("uring")) == 0)
        report(checkup, "io_uring", NAN, NULL, "works");
    else if (*last.message && access("/proc/sys/kernel", F_OK) == 0) /* only Linux could have it */
        report(checkup, "io_uring", NAN,
               strstr(last.message, "build")
                   ? "threads take more of the CPU; install liburing's headers and build again"
                   : "threads take more of the CPU; allow io_uring in the container's seccomp profile, or "
                     "set the sysctl kernel.io_uring_disabled to 0",
               "%s", last.message);
    disk->close(disk);
}

/* The cache may not exist yet, so this asks the nearest folder that does. */
static void check_space(const struct checkup *checkup)
{
    sl_error error;
    struct hf_environment environment = {0};
    if (!environment_read(&environment, &error)) {
        report_error(checkup, "space", &error);
        return;
    }
    struct path_text folder = environment.cache;
    while (!file_exists(folder.text) && strlen(folder.text) > 1)
        folder = path_parent(folder.text);
    struct statvfs disk;
    if (!file_is_folder(folder.text) || access(folder.text, W_OK) != 0 || statvfs(folder.text, &disk) != 0) {
        report(checkup, "space", NAN, "allow it, or set HF_HOME to another place",
               "downloads cannot be written to %s", environment.cache.text);
        return;
    }
    uint64_t room = (uint64_t)disk.f_bavail * disk.f_frsize;
    report(checkup, "space", (double)room,
           room < LITTLE_SPACE ? "a large model takes more; make room, or set HF_HOME to a larger disk"
                               : NULL,
           "%.1f GiB free for downloads, in %s", gibibytes(room), environment.cache.text);
}

/* Sluice's own folder, where the KV cache spills and a server keeps its prefixes. */
static void check_cache(const struct checkup *checkup)
{
    static const char remedy[] = "point XDG_CACHE_HOME at a disk with free space";
    sl_error error;
    struct path_text folder;
    if (!path_user_folder(USER_CACHE, &folder, &error) ||
        !path_make_private_folder(folder.text, remedy, &error))
        report_error(checkup, "cache", &error);
    else if (!file_is_folder(folder.text) || access(folder.text, W_OK) != 0)
        report(checkup, "cache", NAN, remedy, "cannot write in %s", folder.text);
    else
        report(checkup, "cache", NAN, NULL, "%s", folder.text);
}

/* Having no GPU is no fault. Having one that cannot be used is. `cause` says why `gpu` is NULL. */
static void check_gpu(const struct checkup *checkup, const struct gpu_info *gpu, const sl_error *cause)
{
    if (!gpu) {
        if (cause->status != SL_ERROR_NOT_FOUND || file_exists("/dev/nvidiactl"))
            report_error(checkup, "gpu", cause);
        else
            report(checkup, "gpu", NAN, NULL, "none: %.*s", (int)strcspn(cause->message, ";"),
                   cause->message);
        return;
    }
    const char *advice = NULL;
    if (gpu->available < gpu->memory / 2)
        advice = "other programs hold most of its memory; close them";
    else if (gpu->link_rate < SLOW_LINK)
        advice = "weights stream over that link; put the card in a slot with 16 lanes";
    report(checkup, "gpu", (double)gpu->available, advice,
           "%s, compute capability %u.%u, %.1f GiB of %.1f GiB free, %.1f GB/s from the host", gpu->name,
           gpu->major, gpu->minor, gibibytes(gpu->available), gibibytes(gpu->memory), gpu->link_rate / 1e9);
}

/* The disk's checks need a file. `no_file` says why it is NULL. */
static bool run_checks(const struct checkup *checkup, const struct probe_file *file, const sl_error *no_file,
                       double seconds, sl_error *error)
{
    sl_engine_options quiet = *checkup->options;
    sl_observer observer = quiet.observer ? *quiet.observer : (sl_observer){0};
    observer.notice = NULL; /* the findings say it all */
    quiet.observer = &observer;
    sl_error no_gpu;
    struct gpu_info *gpu = gpu_open(&no_gpu);
    struct probe_order order = {.options = &quiet,
                                .gpu = gpu,
                                .file = file ? &file->file : NULL,
                                .memory = os_available_memory() / 2,
                                .seconds = seconds};
    struct machine machine = {0};
    bool ok = probe_everything(order, &machine, error);
    if (ok) {
        check_cpu(checkup, &machine);
        check_memory(checkup);
        check_huge_pages(checkup);
        if (file) {
            check_disk(checkup, file, machine.disk);
            check_direct(checkup, &file->file);
            check_uring(checkup, &file->file);
        } else {
            report_error(checkup, "disk", no_file);
        }
        check_space(checkup);
        check_cache(checkup);
        check_gpu(checkup, gpu, &no_gpu);
    }
    gpu_close(gpu);
    return ok;
}

bool sl_doctor(const sl_model *model, const sl_engine_options *given_options, double seconds,
               void (*visit)(void *context, const sl_finding *finding), void *context, sl_error *error)
{
    sl_engine_options options;
    if (!planning_options(&options, given_options, error) || !planning_check_seconds(seconds, error))
        return false;
    sl_error cause;
    struct probe_file file;
    bool has_file =
        probe_file_open(&file, model ? model->catalog : NULL, true, seconds, options.observer, &cause);
    if (!has_file && cause.status == SL_ERROR_CANCELLED)
        return FAIL_CANCELLED(error);
    bool ok = run_checks(&(struct checkup){&options, visit, context}, has_file ? &file : NULL, &cause,
                         seconds, error);
    probe_file_close(&file);
    return ok;
}
