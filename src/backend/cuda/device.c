#include "backend/cuda/cuda_device.h"

#include <stdlib.h>

_Static_assert(WORKSPACE_BYTES + LIST_BYTES + sizeof(struct book[DTYPE_LIMIT]) <= CARD_OWN_BYTES,
               "the plan counts on this");

static struct gpu *owner_of(struct link *link)
{
    return (struct gpu *)((char *)link - offsetof(struct gpu, link));
}

static struct driver *driver_of(struct link *link)
{
    return owner_of(link)->driver;
}

/* Memory that the system will not pin is still copied, only more slowly. */
static void link_pin(struct link *link, void *memory, uint64_t bytes)
{
    driver_of(link)->pin(driver_of(link), memory, bytes);
}

static void link_unpin(struct link *link, void *memory)
{
    driver_of(link)->unpin(driver_of(link), memory);
}

static void link_send(struct link *link, buffer *to, const void *from, uint64_t bytes)
{
    owner_of(link)->device.done.link_bytes += bytes;
    driver_of(link)->send(driver_of(link), to, from, bytes);
}

static void link_retrieve(struct link *link, void *to, const buffer *from, uint64_t bytes)
{
    driver_of(link)->retrieve(driver_of(link), to, from, bytes);
}

static fence link_mark(struct link *link)
{
    return driver_of(link)->mark(driver_of(link));
}

static bool link_passed(struct link *link, fence mark)
{
    return driver_of(link)->passed(driver_of(link), mark);
}

static bool gpu_check(struct device *device, sl_error *error)
{
    struct gpu *gpu = gpu_of(device);
    gpu_finish(gpu);
    if (gpu->driver->failure)
        return FAIL(error, SL_ERROR_IO, "the %s has failed: %s; start Sluice again, or use --device cpu",
                    gpu->card->name, gpu->driver->failure);
    if (!gpu->failure.status)
        return true;
    *error = gpu->failure;
    gpu->failure.status = SL_OK;
    gpu->table.bytes.count = 0;
    return false;
}

static void gpu_close(struct device *device)
{
    struct gpu *gpu = gpu_of(device);
    if (gpu->workspace)
        device->discard(device, gpu->own, CARD_OWN_BYTES);
    queue_close(gpu);
    if (gpu->own)
        device->unreserve(device, gpu->own, CARD_OWN_BYTES);
    if (gpu->heap.start)
        device->unreserve(device, gpu->heap.start, gpu->heap.bytes);
    ledger_credit(device->ledger, gpu->card->context_bytes + CARD_OWN_BYTES);
    free(gpu->heap.blocks.items);
    free(gpu->table.bytes.items);
    free(gpu->next_table.items);
    free(gpu);
}

static bool start(struct gpu *gpu, sl_error *error)
{
    struct device *device = &gpu->device;
    /* Addresses cost nothing, and gaps may take as many as blocks do. */
    gpu->heap.bytes = 2 * device->ledger->budget;
    if (!queue_open(gpu, error) || !(gpu->heap.start = device->reserve(device, gpu->heap.bytes, error)) ||
        !(gpu->own = device->reserve(device, CARD_OWN_BYTES, error)) ||
        !device->commit(device, gpu->own, CARD_OWN_BYTES, error))
        return false;
    gpu->workspace = gpu->own;
    gpu->lists = buffer_at(gpu->workspace, WORKSPACE_BYTES);
    gpu->books = (const struct book *)buffer_at(gpu->lists, LIST_BYTES);
    gpu_load_books(gpu);
    return gpu_check(device, error);
}

struct device *card_device(const struct card *card, struct ledger *ledger, sl_error *error)
{
    struct gpu *gpu = allocate(1, sizeof *gpu, error);
    if (!gpu || !ledger_charge(ledger, card->context_bytes + CARD_OWN_BYTES, error)) {
        free(gpu);
        return NULL;
    }
    gpu->card = card;
    gpu->driver = card->driver;
    gpu->link = (struct link){link_pin, link_unpin, link_send, link_retrieve, link_mark, link_passed};
    gpu->device = (struct device){"cuda",
                                  ledger,
                                  &gpu->link,
                                  .close = gpu_close,
                                  .check = gpu_check,
                                  .write = gpu_write,
                                  .read = gpu_read,
                                  .copy = gpu_copy,
                                  .mark = gpu_mark,
                                  .wait = gpu_wait};
    gpu_provide_memory(&gpu->device);
    gpu_provide_rows(&gpu->device);
    gpu_provide_products(&gpu->device);
    gpu_provide_attention(&gpu->device);
    if (start(gpu, error))
        return &gpu->device;
    gpu_close(&gpu->device);
    return NULL;
}
