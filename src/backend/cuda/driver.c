/* The CUDA driver API. libcuda is loaded when a GPU is first wanted, so the program also runs without it. */
#include "backend/cuda/driver.h"

#include "base/error.h"

#ifdef SLUICE_CUDA_IMAGE

#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>

/* The kernels, as nvcc built them. */
__asm__(".pushsection .rodata\n.balign 16\nkernel_image: .incbin \"" SLUICE_CUDA_IMAGE "\"\n.popsection");
extern const char kernel_image[] __attribute__((visibility("hidden")));

/* clang-format off */
#define EACH_FUNCTION(X)                                                                                     \
    X(cuInit) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute)                  \
    X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) X(cuCtxSetCurrent) X(cuCtxSetLimit)             \
    X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncGetAttribute) X(cuLaunchKernelEx)   \
    X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamQuery) X(cuStreamSynchronize)                             \
    X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery)                                      \
    X(cuMemGetInfo) X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemCreate) X(cuMemRelease) X(cuMemMap)    \
    X(cuMemUnmap) X(cuMemSetAccess) X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemHostGetDevicePointer) \
    X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuDeviceTotalMem) X(cuFuncSetAttribute)        \
    X(cuGraphCreate) X(cuGraphAddKernelNode) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch)                 \
    X(cuGraphExecKernelNodeSetParams) X(cuGraphExecDestroy) X(cuGraphDestroy)
/* clang-format on */

/* The second is below the time after which a display's watchdog kills a kernel. */
static const double PATIENCE_SECONDS = 120, FLAG_PATIENCE_SECONDS = 1;

/* An SM must be idle to change its split between shared memory and L1 cache. So all kernels ask for the same
 * one, in percent, and can then overlap. */
enum { SHARED_CARVEOUT = 85 };

enum { OLDEST_CAPABILITY = 75, THREAD_STACK = 64 };

/* From this generation on, kernels are built to start while the one before them runs. */
enum { FIRST_DEPENDENT_LAUNCH = 90 };

struct cuda_driver {
    struct driver driver;
#define DECLARE(name) __typeof__(name) *(name);
    EACH_FUNCTION(DECLARE)
    void *add_edges; /* cuGraphAddDependencies_v2, which drivers before 12.3 lack */
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CUfunction kernels[KERNELS];
    CUresult result; /* of the last call */
    CUstream compute_stream, copy_stream;
    CUevent events[MARK_LIMIT];
    uint64_t marked, passed;
};

static const struct {
    const char *name;
    unsigned threads;
} kernels[KERNELS] = {
#define DESCRIBE(name, threads, blocks, type) {"sluice_" #name, threads},
    EACH_KERNEL(DESCRIBE)};

static bool succeeds(struct cuda_driver *cuda, CUresult result)
{
    cuda->result = result;
    if (result && !cuda->driver.failure && cuda->cuGetErrorString(result, &cuda->driver.failure))
        cuda->driver.failure = "an unknown error";
    return !result;
}

#define CALL(function, ...) (!cuda->driver.failure && succeeds(cuda, cuda->function(__VA_ARGS__)))

/* An engine may move between threads, and the current context belongs to a thread. This takes the driver
 * or its copy queue. */
static struct cuda_driver *enter(void *driver)
{
    struct cuda_driver *cuda = driver;
    cuda->cuCtxSetCurrent(cuda->context);
    return cuda;
}

static buffer *as_buffer(CUdeviceptr address)
{
    return (buffer *)address; /* NOLINT(performance-no-int-to-ptr): the driver's addresses are integers */
}

static uint64_t free_memory(struct driver *driver)
{
    struct cuda_driver *cuda = enter(driver);
    size_t available, total;
    return CALL(cuMemGetInfo, &available, &total) ? available : 0;
}

static buffer *reserve(struct driver *driver, uint64_t bytes)
{
    CUdeviceptr start;
    return driver->hung || enter(driver)->cuMemAddressReserve(&start, bytes, GRANULE, 0, 0)
               ? NULL
               : as_buffer(start);
}

static void unreserve(struct driver *driver, buffer *start, uint64_t bytes)
{
    if (!driver->hung)
        enter(driver)->cuMemAddressFree((CUdeviceptr)start, bytes);
}

static void unmap(struct driver *driver, buffer *start, uint64_t bytes)
{
    struct cuda_driver *cuda = enter(driver);
    for (uint64_t at = 0; at < bytes && !driver->hung; at += GRANULE)
        cuda->cuMemUnmap((CUdeviceptr)start + at, GRANULE);
}

/* Each granule is its own allocation, because an allocation can only be freed whole. */
static bool map(struct driver *driver, buffer *start, uint64_t bytes)
{
    struct cuda_driver *cuda = enter(driver);
    CUmemLocation here = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = cuda->device};
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = here};
    uint64_t mapped = 0;
    for (CUmemGenericAllocationHandle granule; mapped < bytes; mapped += GRANULE) {
        if (driver->hung || cuda->cuMemCreate(&granule, GRANULE, &kind, 0))
            break;
        CUresult result = cuda->cuMemMap((CUdeviceptr)start + mapped, GRANULE, 0, granule, 0);
        cuda->cuMemRelease(granule);
        if (result)
            break;
    }
    CUmemAccessDesc access = {here, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (mapped == bytes && (!bytes || !cuda->cuMemSetAccess((CUdeviceptr)start, bytes, &access, 1)))
        return true;
    unmap(driver, start, mapped);
    return false;
}

static buffer *pin(struct copy_queue *copies, void *memory, uint64_t bytes)
{
    struct cuda_driver *cuda = enter(copies);
    CUdeviceptr address;
    if (cuda->driver.hung || cuda->cuMemHostRegister(memory, bytes, CU_MEMHOSTREGISTER_DEVICEMAP) ||
        cuda->cuMemHostGetDevicePointer(&address, memory, 0))
        return NULL;
    return as_buffer(address);
}

static void unpin(struct copy_queue *copies, void *memory)
{
    struct cuda_driver *cuda = enter(copies);
    if (!cuda->driver.hung)
        cuda->cuMemHostUnregister(memory);
}

static void launch(struct driver *driver, const struct launch *l)
{
    struct cuda_driver *cuda = enter(driver);
    CUlaunchAttribute dependent_launch = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                          .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {.gridDimX = l->grid.x,
                             .gridDimY = l->grid.y,
                             .gridDimZ = l->grid.z,
                             .blockDimX = kernels[l->kernel].threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = l->shared_bytes,
                             .hStream = cuda->compute_stream,
                             .attrs = &dependent_launch,
                             .numAttrs = driver->code_arch >= FIRST_DEPENDENT_LAUNCH};
    (void)CALL(cuLaunchKernelEx, &config, cuda->kernels[l->kernel], (void **)&l->argument, NULL);
}

struct graph {
    CUgraph graph;
    CUgraphExec executable;
    CUgraphNode nodes[];
};

static CUDA_KERNEL_NODE_PARAMS node_of(const struct cuda_driver *cuda, const struct launch *l)
{
    return (CUDA_KERNEL_NODE_PARAMS){.func = cuda->kernels[l->kernel],
                                     .gridDimX = l->grid.x,
                                     .gridDimY = l->grid.y,
                                     .gridDimZ = l->grid.z,
                                     .blockDimX = kernels[l->kernel].threads,
                                     .blockDimY = 1,
                                     .blockDimZ = 1,
                                     .sharedMemBytes = l->shared_bytes,
                                     .kernelParams = (void **)&l->argument};
}

/* Makes node `index`, which follows the one before it as a dependent launch where it can. */
static bool add_node(struct cuda_driver *cuda, struct graph *graph, uint32_t index, const struct launch *l)
{
    CUDA_KERNEL_NODE_PARAMS params = node_of(cuda, l);
    CUgraphNode *node = &graph->nodes[index];
#if CUDA_VERSION >= 12030
    __typeof__(cuGraphAddDependencies_v2) *add_edges = cuda->add_edges;
    CUgraphEdgeData edge = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                            .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    if (index && add_edges && cuda->driver.code_arch >= FIRST_DEPENDENT_LAUNCH)
        return !cuda->cuGraphAddKernelNode(node, graph->graph, NULL, 0, &params) &&
               !add_edges(graph->graph, node - 1, node, &edge, 1);
#endif
    return !cuda->cuGraphAddKernelNode(node, graph->graph, index ? node - 1 : NULL, index ? 1 : 0, &params);
}

static void destroy_graph(struct driver *driver, struct graph *graph)
{
    struct cuda_driver *cuda = enter(driver);
    if (graph->executable && !driver->hung)
        cuda->cuGraphExecDestroy(graph->executable);
    if (graph->graph && !driver->hung)
        cuda->cuGraphDestroy(graph->graph);
    free(graph);
}

static struct graph *create_graph(struct driver *driver, const struct launch *launches, uint32_t count)
{
    struct cuda_driver *cuda = enter(driver);
    struct graph *graph = calloc(1, sizeof *graph + count * sizeof(CUgraphNode));
    bool ok = graph && !driver->failure && !cuda->cuGraphCreate(&graph->graph, 0);
    for (uint32_t i = 0; ok && i < count; i++)
        ok = add_node(cuda, graph, i, &launches[i]);
    if (ok && !cuda->cuGraphInstantiateWithFlags(&graph->executable, graph->graph, 0))
        return graph;
    if (graph)
        destroy_graph(driver, graph);
    return NULL;
}

static void update_graph(struct driver *driver, struct graph *graph, uint32_t index, const struct launch *l)
{
    struct cuda_driver *cuda = enter(driver);
    CUDA_KERNEL_NODE_PARAMS params = node_of(cuda, l);
    (void)CALL(cuGraphExecKernelNodeSetParams, graph->executable, graph->nodes[index], &params);
}

static void launch_graph(struct driver *driver, struct graph *graph)
{
    struct cuda_driver *cuda = enter(driver);
    (void)CALL(cuGraphLaunch, graph->executable, cuda->compute_stream);
}

static bool has_ended(struct cuda_driver *cuda, CUresult state)
{
    return state != CUDA_ERROR_NOT_READY && succeeds(cuda, state);
}

static bool is_idle(struct driver *driver)
{
    struct cuda_driver *cuda = enter(driver);
    return has_ended(cuda, cuda->cuStreamQuery(cuda->compute_stream)) || driver->failure;
}

static void send_bytes(struct copy_queue *copies, buffer *to, const void *from, uint64_t bytes)
{
    struct cuda_driver *cuda = enter(copies);
    (void)CALL(cuMemcpyHtoDAsync, (CUdeviceptr)to, from, bytes, cuda->copy_stream);
}

static void retrieve_bytes(struct copy_queue *copies, void *to, const buffer *from, uint64_t bytes)
{
    struct cuda_driver *cuda = enter(copies);
    (void)CALL(cuMemcpyDtoHAsync, to, (CUdeviceptr)from, bytes, cuda->copy_stream);
}

static bool passed(struct copy_queue *copies, fence mark)
{
    struct cuda_driver *cuda = enter(copies);
    while (cuda->passed < mark &&
           has_ended(cuda, cuda->cuEventQuery(cuda->events[cuda->passed % MARK_LIMIT])))
        cuda->passed++;
    return cuda->passed >= mark || cuda->driver.failure;
}

static fence mark(struct copy_queue *copies)
{
    struct cuda_driver *cuda = enter(copies);
    (void)CALL(cuEventRecord, cuda->events[cuda->marked % MARK_LIMIT], cuda->copy_stream);
    return ++cuda->marked;
}

/* libcuda stays loaded, because it has threads of its own. */
static void close_cuda(struct driver *driver)
{
    struct cuda_driver *cuda = (struct cuda_driver *)driver;
    if (cuda->context && !driver->hung) {
        enter(driver);
        CUstream streams[] = {cuda->compute_stream, cuda->copy_stream};
        for (size_t i = 0; i < COUNT_OF(streams) && streams[i]; i++) {
            cuda->cuStreamSynchronize(streams[i]);
            cuda->cuStreamDestroy(streams[i]);
        }
        for (size_t i = 0; i < MARK_LIMIT && cuda->events[i]; i++)
            cuda->cuEventDestroy(cuda->events[i]);
        if (cuda->module)
            cuda->cuModuleUnload(cuda->module);
        cuda->cuDevicePrimaryCtxRelease(cuda->device);
    }
    free(cuda);
}

static bool load_library(struct cuda_driver *cuda, sl_error *error)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(error, SL_ERROR_NOT_FOUND,
                    "NVIDIA's driver is not installed; install it, or use the CPU");
    bool complete = true;
/* cuda.h renames some functions to their latest versions, so a name is expanded before it is quoted. */
#define QUOTE(name) #name
#define LOAD(name)                                                                                           \
    cuda->name = dlsym(library, QUOTE(name));                                                                \
    complete = complete && cuda->name;
    EACH_FUNCTION(LOAD)
    cuda->add_edges = dlsym(library, "cuGraphAddDependencies_v2");
    return complete ||
           FAIL(error, SL_ERROR_UNSUPPORTED, "NVIDIA's driver is too old; update it, or use the CPU");
}

static uint32_t attribute(struct cuda_driver *cuda, CUdevice_attribute which)
{
    int value;
    return CALL(cuDeviceGetAttribute, &value, which, cuda->device) ? (uint32_t)value : 0;
}

static bool find_gpu(struct cuda_driver *cuda, sl_error *error)
{
    struct gpu_info *gpu = &cuda->driver.gpu;
    size_t memory;
    if (!CALL(cuInit, 0) || !CALL(cuDeviceGet, &cuda->device, 0) ||
        !CALL(cuDeviceTotalMem, &memory, cuda->device) ||
        !CALL(cuDeviceGetName, gpu->name, sizeof gpu->name, cuda->device))
        return FAIL(error, SL_ERROR_UNSUPPORTED,
                    "there is no GPU to use: %s; check nvidia-smi, or use the CPU", cuda->driver.failure);
    gpu->memory = memory;
    gpu->integrated = attribute(cuda, CU_DEVICE_ATTRIBUTE_INTEGRATED);
    gpu->major = attribute(cuda, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    gpu->minor = attribute(cuda, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    gpu->sm_count = attribute(cuda, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    cuda->driver.threads_per_sm = attribute(cuda, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
    cuda->driver.shared_bytes = attribute(cuda, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    if (10 * gpu->major + gpu->minor < OLDEST_CAPABILITY)
        return FAIL(error, SL_ERROR_UNSUPPORTED,
                    "the %s has compute capability %u.%u, and Sluice needs 7.5 or more; use the CPU",
                    gpu->name, gpu->major, gpu->minor);
    return attribute(cuda, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) ||
           FAIL(error, SL_ERROR_UNSUPPORTED, "the %s cannot map memory piece by piece here; use the CPU",
                gpu->name);
}

static bool load_kernel(struct cuda_driver *cuda, enum kernel kernel, int *version, int *stack_bytes)
{
    CUfunction *function = &cuda->kernels[kernel];
    int fixed_bytes = 0;
    return CALL(cuModuleGetFunction, function, cuda->module, kernels[kernel].name) &&
           CALL(cuFuncGetAttribute, version, CU_FUNC_ATTRIBUTE_PTX_VERSION, *function) &&
           CALL(cuFuncGetAttribute, stack_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, *function) &&
           CALL(cuFuncGetAttribute, &fixed_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, *function) &&
           CALL(cuFuncSetAttribute, *function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                (int)cuda->driver.shared_bytes - fixed_bytes) &&
           CALL(cuFuncSetAttribute, *function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                SHARED_CARVEOUT);
}

static bool start(struct driver *d, sl_error *error)
{
    struct cuda_driver *cuda = (struct cuda_driver *)d;
    int version = 0, largest_stack = THREAD_STACK;
    /* By default the driver reserves 1 KiB of stack for every thread that the GPU can hold. The kernels use
     * almost none. */
    bool ok = CALL(cuDevicePrimaryCtxRetain, &cuda->context, cuda->device) &&
              CALL(cuCtxSetCurrent, cuda->context) &&
              CALL(cuCtxSetLimit, CU_LIMIT_STACK_SIZE, THREAD_STACK) &&
              CALL(cuModuleLoadData, &cuda->module, kernel_image) &&
              CALL(cuStreamCreate, &cuda->compute_stream, CU_STREAM_NON_BLOCKING) &&
              CALL(cuStreamCreate, &cuda->copy_stream, CU_STREAM_NON_BLOCKING);
    for (enum kernel kernel = 0; ok && kernel < KERNELS; kernel++) {
        int stack_bytes = 0;
        ok = load_kernel(cuda, kernel, &version, &stack_bytes);
        largest_stack = MAX(largest_stack, stack_bytes);
    }
    /* Otherwise the driver would enlarge the stacks at a kernel's first launch, beyond the budget. */
    ok = ok && CALL(cuCtxSetLimit, CU_LIMIT_STACK_SIZE, (size_t)largest_stack);
    for (size_t i = 0; ok && i < MARK_LIMIT; i++)
        ok = CALL(cuEventCreate, &cuda->events[i], CU_EVENT_DISABLE_TIMING);
    d->code_arch = (uint32_t)version;
    bool occupied = cuda->result == CUDA_ERROR_OUT_OF_MEMORY || cuda->result == CUDA_ERROR_DEVICE_UNAVAILABLE;
    return ok || FAIL(error, occupied ? SL_ERROR_MEMORY : SL_ERROR_UNSUPPORTED,
                      "cannot start the %s: %s; %s, or use --device cpu", d->gpu.name, d->failure,
                      occupied ? "close programs that use it" : "update its driver");
}

struct driver *driver_open(sl_error *error)
{
    struct cuda_driver *cuda = allocate(1, sizeof *cuda, error);
    if (!cuda)
        return NULL;
    cuda->driver = (struct driver){.copies = {.pin = pin,
                                              .unpin = unpin,
                                              .send = send_bytes,
                                              .retrieve = retrieve_bytes,
                                              .mark = mark,
                                              .passed = passed},
                                   .patience = PATIENCE_SECONDS,
                                   .flag_patience = FLAG_PATIENCE_SECONDS,
                                   .start = start,
                                   .close = close_cuda,
                                   .free_memory = free_memory,
                                   .reserve = reserve,
                                   .map = map,
                                   .unmap = unmap,
                                   .unreserve = unreserve,
                                   .launch = launch,
                                   .create_graph = create_graph,
                                   .update_graph = update_graph,
                                   .launch_graph = launch_graph,
                                   .destroy_graph = destroy_graph,
                                   .is_idle = is_idle};
    if (load_library(cuda, error) && find_gpu(cuda, error))
        return &cuda->driver;
    close_cuda(&cuda->driver);
    return NULL;
}

#else

struct driver *driver_open(sl_error *error)
{
    error_set(error, SL_ERROR_NOT_FOUND,
              "this Sluice was built without CUDA; build it again with nvcc on the PATH, or use the CPU");
    return NULL;
}

#endif
