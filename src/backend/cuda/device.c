/* The CUDA device: its memory, and opening it.
 *
 * Allocations lie side by side in one range of virtual addresses. Only the granules that they touch are
 * mapped and charged, so memory that is freed anywhere can go to the weights. */
#include "backend/cuda/cuda_device.h"

#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 256 };

_Static_assert(WORKSPACE_BYTES + UPLOAD_BYTES + SPAN_TABLE_BYTES + sizeof(struct gpu_codebook[DTYPE_LIMIT]) +
                       sizeof(uint32_t[SPLIT_BAND_LIMIT]) <=
                   GPU_OWN_BYTES,
               "the memory plan counts on this");

static bool fail_for_memory(const struct cuda_device *cuda, sl_error *error)
{
    return FAIL(error, SL_ERROR_MEMORY,
                "the %s is out of memory; close other programs that use it, or lower --gpu-budget",
                cuda->gpu->name);
}

static buffer *cuda_reserve(struct device *device, uint64_t bytes, sl_error *error)
{
    struct cuda_device *cuda = cuda_of(device);
    buffer *memory = cuda->driver->reserve(cuda->driver, round_up(bytes, GRANULE));
    if (!memory)
        fail_for_memory(cuda, error);
    return memory;
}

static bool cuda_commit(struct device *device, buffer *memory, uint64_t bytes, sl_error *error)
{
    struct cuda_device *cuda = cuda_of(device);
    return cuda->driver->map(cuda->driver, memory, bytes) || fail_for_memory(cuda, error);
}

static void cuda_populate(struct device *device, const struct region *regions, uint32_t count)
{
    (void)device, (void)regions, (void)count;
}

static void cuda_discard(struct device *device, buffer *memory, uint64_t bytes)
{
    struct cuda_device *cuda = cuda_of(device);
    if (!bytes)
        return;
    cuda_finish(device);
    cuda->driver->unmap(cuda->driver, memory, bytes);
}

static void cuda_unreserve(struct device *device, buffer *memory, uint64_t bytes)
{
    struct driver *driver = cuda_of(device)->driver;
    driver->unreserve(driver, memory, round_up(bytes, GRANULE));
}

/* A block's offsets in the heap, and the granules that it shares with no other block. */
struct heap_place {
    size_t index;
    struct address_range block;
    struct region own;
};

/* `block` is not in the list, and belongs before number `index`. */
static struct heap_place place_of(const struct gpu_heap *heap, size_t index, struct address_range block)
{
    const struct address_range *blocks = heap->blocks.items;
    uint64_t start =
        MAX(round_down(block.start, GRANULE), index ? round_up(blocks[index - 1].end, GRANULE) : 0);
    uint64_t end = MIN(round_up(block.end, GRANULE),
                       index < heap->blocks.count ? round_down(blocks[index].start, GRANULE) : UINT64_MAX);
    return (struct heap_place){index, block, {buffer_at(heap->start, start), saturating_sub(end, start)}};
}

static struct heap_place first_gap(const struct gpu_heap *heap, uint64_t bytes)
{
    size_t index = 0;
    uint64_t start = 0;
    while (index < heap->blocks.count && heap->blocks.items[index].start - start < bytes)
        start = heap->blocks.items[index++].end;
    return place_of(heap, index, (struct address_range){start, start + bytes});
}

/* Charging the ledger may evict other blocks and so move the gap. This repeats until the charge covers it. */
static bool charge_for_gap(struct cuda_device *cuda, uint64_t bytes, struct heap_place *place,
                           sl_error *error)
{
    struct ledger *ledger = cuda->device.ledger;
    for (uint64_t charged = 0;; charged = place->own.bytes) {
        *place = first_gap(&cuda->heap, bytes);
        if (place->own.bytes <= charged) {
            ledger_credit(ledger, charged - place->own.bytes);
            return true;
        }
        if (!ledger_charge(ledger, place->own.bytes - charged, error)) {
            ledger_credit(ledger, charged);
            return false;
        }
    }
}

static buffer *cuda_allocate(struct device *device, uint64_t bytes, sl_error *error)
{
    struct cuda_device *cuda = cuda_of(device);
    struct gpu_heap *heap = &cuda->heap;
    struct heap_place place;
    bytes = round_up(MAX(bytes, 1), ALIGNMENT);
    if (!ARRAY_RESERVE(&heap->blocks, 1, error) || !charge_for_gap(cuda, bytes, &place, error))
        return NULL;
    bool fits = place.block.end <= heap->bytes || fail_for_memory(cuda, error);
    if (!fits || !cuda_commit(device, place.own.start, place.own.bytes, error)) {
        ledger_credit(device->ledger, place.own.bytes);
        return NULL;
    }
    struct address_range *at = heap->blocks.items + place.index;
    memmove(at + 1, at, (heap->blocks.count - place.index) * sizeof *at);
    *at = place.block;
    heap->blocks.count++;
    buffer *memory = buffer_at(heap->start, place.block.start);
    cuda_copy(device, memory, NULL, bytes);
    return memory;
}

static void cuda_release(struct device *device, buffer *memory, uint64_t bytes)
{
    (void)bytes;
    struct gpu_heap *heap = &cuda_of(device)->heap;
    if (!memory)
        return;
    struct address_range *at = heap->blocks.items;
    while (buffer_at(heap->start, at->start) != memory)
        at++;
    struct address_range block = *at;
    size_t index = (size_t)(at - heap->blocks.items);
    heap->blocks.count--;
    memmove(at, at + 1, (heap->blocks.count - index) * sizeof *at);
    struct region own = place_of(heap, index, block).own;
    cuda_discard(device, own.start, own.bytes);
    ledger_credit(device->ledger, own.bytes);
}

static bool cuda_check(struct device *device, sl_error *error)
{
    struct cuda_device *cuda = cuda_of(device);
    cuda_finish(device);
    device->gave_up |= atomic_exchange((_Atomic uint32_t *)(cuda->queue.staging + GAVE_UP_OFFSET), 0);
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

static bool cuda_poll(struct device *device, fence mark, bool *passed, sl_error *error)
{
    struct cuda_device *cuda = cuda_of(device);
    queue_submit(cuda);
    *passed = !cuda->failure.status && queue_has_passed(cuda, mark);
    return (!cuda->failure.status && !cuda->driver->failure) || cuda_check(device, error);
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
    free(cuda->listed.items);
    free(cuda);
}

static bool start(struct cuda_device *cuda, sl_error *error)
{
    struct device *device = &cuda->device;
    if (!queue_open(cuda, error))
        return false;
    /* Addresses cost nothing, and the gaps may take as many as the blocks do. */
    cuda->heap.bytes = 2 * device->ledger->budget;
    cuda->heap.start = cuda_reserve(device, cuda->heap.bytes, error);
    if (!cuda->heap.start)
        return false;
    cuda->own = cuda_reserve(device, GPU_OWN_BYTES, error);
    if (!cuda->own || !cuda_commit(device, cuda->own, GPU_OWN_BYTES, error))
        return false;
    cuda->workspace = cuda->own;
    cuda->uploads = buffer_at(cuda->workspace, WORKSPACE_BYTES);
    cuda->table.copy = buffer_at(cuda->uploads, UPLOAD_BYTES);
    cuda->codebooks = (const struct gpu_codebook *)buffer_at(cuda->table.copy, SPAN_TABLE_BYTES);
    cuda->finished_blocks = (uint32_t *)(cuda->codebooks + DTYPE_LIMIT);
    cuda_copy(device, (buffer *)cuda->finished_blocks, NULL, sizeof(uint32_t[SPLIT_BAND_LIMIT]));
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
    link_init(&cuda->link, gpu);
    cuda->device = (struct device){.name = "cuda",
                                   .ledger = ledger,
                                   .caps = {.own_memory = true, .asynchronous = true},
                                   .copies = &cuda->link.copies,
                                   .close = cuda_close,
                                   .finish = cuda_finish,
                                   .check = cuda_check,
                                   .poll = cuda_poll,

                                   .allocate = cuda_allocate,
                                   .release = cuda_release,
                                   .reserve = cuda_reserve,
                                   .commit = cuda_commit,
                                   .populate = cuda_populate,
                                   .discard = cuda_discard,
                                   .unreserve = cuda_unreserve,
                                   .write = cuda_write,
                                   .read = cuda_read,
                                   .copy = cuda_copy};
    cuda_provide_rows(&cuda->device);
    cuda_provide_chain(&cuda->device);
    cuda_provide_matmul(&cuda->device);
    cuda_provide_experts(&cuda->device);
    cuda_provide_attention(&cuda->device);
    if (start(cuda, error))
        return &cuda->device;
    cuda_close(&cuda->device);
    return NULL;
}
