#include "backend/cuda/cuda_device.h"

#include <stdlib.h>

_Static_assert(WORKSPACE_BYTES + LIST_BYTES + sizeof(struct book[DTYPE_LIMIT]) <= GPU_OWN_BYTES,
               "the plan counts on this");

static struct cuda_device *owner_of(struct copy_queue *copies)
{
    return (struct cuda_device *)((char *)copies - offsetof(struct cuda_device, copies));
}

static struct driver *driver_of(struct copy_queue *copies)
{
    return owner_of(copies)->driver;
}

/* Memory that the system will not pin is still copied, only more slowly. */
static void link_pin(struct copy_queue *copies, void *memory, uint64_t bytes)
{
    driver_of(copies)->pin(driver_of(copies), memory, bytes);
}

static void link_unpin(struct copy_queue *copies, void *memory)
{
    driver_of(copies)->unpin(driver_of(copies), memory);
}

static void link_send(struct copy_queue *copies, buffer *to, const void *from, uint64_t bytes)
{
    owner_of(copies)->device.done.link_bytes += bytes;
    driver_of(copies)->send(driver_of(copies), to, from, bytes);
}

static void link_retrieve(struct copy_queue *copies, void *to, const buffer *from, uint64_t bytes)
{
    driver_of(copies)->retrieve(driver_of(copies), to, from, bytes);
}

static fence link_mark(struct copy_queue *copies)
{
    return driver_of(copies)->mark(driver_of(copies));
}

static bool link_passed(struct copy_queue *copies, fence mark)
{
    return driver_of(copies)->passed(driver_of(copies), mark);
}

static bool cuda_check(struct device *device, sl_error *error)
{
    struct cuda_device *cuda = cuda_of(device);
    cuda_finish(cuda);
    if (cuda->driver->failure)
        return FAIL(error, SL_ERROR_IO, "the %s has failed: %s; start Sluice again, or use --device cpu",
                    cuda->gpu->name, cuda->driver->failure);
    if (!cuda->failure.status)
        return true;
    *error = cuda->failure;
    cuda->failure.status = SL_OK;
    cuda->table.bytes.count = 0;
    return false;
}

static void cuda_close(struct device *device)
{
    struct cuda_device *cuda = cuda_of(device);
    if (cuda->workspace)
        device->discard(device, cuda->own, GPU_OWN_BYTES);
    queue_close(cuda);
    if (cuda->own)
        device->unreserve(device, cuda->own, GPU_OWN_BYTES);
    if (cuda->heap.start)
        device->unreserve(device, cuda->heap.start, cuda->heap.bytes);
    ledger_credit(device->ledger, cuda->gpu->context_bytes + GPU_OWN_BYTES);
    free(cuda->heap.blocks.items);
    free(cuda->table.bytes.items);
    free(cuda->next_table.items);
    free(cuda);
}

static bool start(struct cuda_device *cuda, sl_error *error)
{
    struct device *device = &cuda->device;
    /* Addresses cost nothing, and gaps may take as many as blocks do. */
    cuda->heap.bytes = 2 * device->ledger->budget;
    if (!queue_open(cuda, error) || !(cuda->heap.start = device->reserve(device, cuda->heap.bytes, error)) ||
        !(cuda->own = device->reserve(device, GPU_OWN_BYTES, error)) ||
        !device->commit(device, cuda->own, GPU_OWN_BYTES, error))
        return false;
    cuda->workspace = cuda->own;
    cuda->lists = buffer_at(cuda->workspace, WORKSPACE_BYTES);
    cuda->books = (const struct book *)buffer_at(cuda->lists, LIST_BYTES);
    cuda_load_codebooks(cuda);
    return cuda_check(device, error);
}

struct device *gpu_device(const struct gpu_info *gpu, struct ledger *ledger, sl_error *error)
{
    struct cuda_device *cuda = allocate(1, sizeof *cuda, error);
    if (!cuda || !ledger_charge(ledger, gpu->context_bytes + GPU_OWN_BYTES, error)) {
        free(cuda);
        return NULL;
    }
    cuda->gpu = gpu;
    cuda->driver = gpu->driver;
    cuda->copies =
        (struct copy_queue){link_pin, link_unpin, link_send, link_retrieve, link_mark, link_passed};
    cuda->device = (struct device){.name = "cuda",
                                   .ledger = ledger,
                                   .caps = {.own_memory = true, .asynchronous = true},
                                   .copies = &cuda->copies,
                                   .close = cuda_close,
                                   .check = cuda_check,
                                   .write = cuda_write,
                                   .read = cuda_read,
                                   .copy = cuda_copy,
                                   .mark = cuda_mark,
                                   .wait = cuda_wait};
    cuda_provide_memory(&cuda->device);
    cuda_provide_rows(&cuda->device);
    cuda_provide_matmul(&cuda->device);
    cuda_provide_attention(&cuda->device);
    if (start(cuda, error))
        return &cuda->device;
    cuda_close(&cuda->device);
    return NULL;
}
