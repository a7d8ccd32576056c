/* The order of work on the GPU. A launch costs microseconds, which is more than most operations on a few rows
 * take. So those are gathered into lists, and one block runs a whole list. Reads and writes are such steps
 * too: the copy engines are busy with weights. */
#include "backend/cuda/cuda_device.h"

#include "base/os/os.h"

#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

enum {
    LONE_ITEMS = 2 * STEP_WARPS, /* more take a lone block longer than another launch would */
    SIGNAL_BYTES = 256,
    TRANSFER_LIMIT = STAGING_BYTES / 2,
    COPY_LIMIT = GIB,
    LOOKS = 400000, /* at the signal, in about a tenth of a millisecond */
};

/* A wait that has gone on this long is worth no core. */
static const double SPIN_SECONDS = 2e-3;

bool queue_open(struct cuda_device *cuda, sl_error *error)
{
    struct cuda_queue *q = &cuda->queue;
    q->staged = SIGNAL_BYTES;
    q->staging = os_map(STAGING_BYTES);
    if (q->staging)
        q->staging_as_seen = cuda->driver->pin(cuda->driver, q->staging, STAGING_BYTES);
    return q->staging_as_seen ||
           FAIL(error, SL_ERROR_MEMORY, "the system will not pin memory for the GPU; use --device cpu");
}

void queue_close(struct cuda_device *cuda)
{
    struct cuda_queue *q = &cuda->queue;
    if (q->staging_as_seen) {
        cuda_finish(cuda);
        while (!cuda->driver->is_idle(cuda->driver))
            ;
        cuda->driver->unpin(cuda->driver, q->staging);
    }
    if (q->staging)
        os_unmap(q->staging, STAGING_BYTES);
}

static void launch_steps(struct cuda_device *cuda)
{
    struct cuda_queue *q = &cuda->queue;
    uint64_t blocks = q->phase_items > LONE_ITEMS ? divide_up(q->phase_items, STEP_WARPS) : 1;
    if (q->list.count || q->list.signal)
        cuda->driver->launch(cuda->driver, KERNEL_run_steps,
                             (struct grid){(uint32_t)MIN(blocks, cuda->gpu->processors), 1, 1}, &q->list);
    q->list.count = q->list.phases = q->phase_start = q->phase_items = 0;
    q->list.signal = NULL;
}

void queue_launch(struct cuda_device *cuda, enum kernel kernel, struct grid grid, const void *argument)
{
    if (!grid.x || !grid.y || !grid.z || cuda->failure.status)
        return;
    launch_steps(cuda);
    cuda->driver->launch(cuda->driver, kernel, grid, argument);
    cuda->queue.enqueued++;
}

static struct extent extent_of(struct rows rows)
{
    uint64_t floats = rows.count ? (uint64_t)(rows.count - 1) * rows.stride + rows.width : 0;
    return (struct extent){(uintptr_t)rows.data, (uintptr_t)rows.data + floats * sizeof(float)};
}

static bool overlap(struct rows a, struct rows b)
{
    return extent_of(a).start < extent_of(b).end && extent_of(b).start < extent_of(a).end;
}

static bool touches(const struct step *step, struct rows rows)
{
    return overlap(step->output, rows) ||
           (step->kind != STEP_WRITE && (overlap(step->input, rows) || overlap(step->other, rows)));
}

static bool must_wait(const struct cuda_queue *q, const struct step *step)
{
    for (const struct step *other = q->list.steps + q->phase_start; other < q->list.steps + q->list.count;
         other++)
        if (touches(step, other->output) || touches(other, step->output))
            return true;
    return false;
}

/* Adds one more row to `rows`, at either end, if it continues their spacing. */
static bool extend(struct rows *rows, struct rows row, bool in_front)
{
    if (!rows->count || !row.count)
        return rows->count == row.count;
    uintptr_t first = (uintptr_t)rows->data, last = (uintptr_t)rows_range(*rows, rows->count - 1, 1).data;
    uint64_t gap = (in_front ? first - (uintptr_t)row.data : (uintptr_t)row.data - last) / sizeof(float);
    if (row.count > 1 || row.width != rows->width || gap > UINT32_MAX ||
        (rows->count > 1 && gap != rows->stride))
        return false;
    *rows = (struct rows){in_front ? row.data : rows->data, rows->count + 1, row.width, (uint32_t)gap};
    return true;
}

/* Experts come one by one with a row each, and the time of a launch grows with its list. */
static bool join_last(struct cuda_queue *q, const struct step *step)
{
    if (!q->list.count || (step->kind != STEP_GATE && step->kind != STEP_QUANTIZE && step->kind != STEP_COPY))
        return false;
    struct step *last = &q->list.steps[q->list.count - 1], joined = *last;
    bool in_front = (uintptr_t)step->output.data < (uintptr_t)last->output.data;
    if (step->kind != last->kind || step->choice != last->choice ||
        !extend(&joined.output, step->output, in_front) || !extend(&joined.input, step->input, in_front) ||
        !extend(&joined.other, step->other, in_front))
        return false;
    joined.items += step->items;
    *last = joined;
    return true;
}

void queue_step(struct cuda_device *cuda, struct step step)
{
    struct cuda_queue *q = &cuda->queue;
    if (!step.pieces)
        step.pieces = (uint32_t)divide_up(step.output.width, PIECE);
    if (!step.items)
        step.items = step.output.count * step.pieces;
    if (!step.items || cuda->failure.status)
        return;
    bool waits = must_wait(q, &step);
    bool needs_lone_block = waits || q->phase_start;
    uint32_t items = waits ? MAX(q->phase_items, step.items) : q->phase_items + step.items;
    bool fits = !needs_lone_block || items <= LONE_ITEMS;
    q->enqueued++;
    if (fits && !waits && join_last(q, &step)) {
        q->phase_items = items;
        return;
    }
    if (!fits || q->list.count == STEP_LIMIT) {
        launch_steps(cuda);
    } else if (waits) {
        q->phase_start = q->list.count;
        q->phase_items = 0;
    }
    q->list.phases += q->list.count == q->phase_start;
    step.phase = (uint8_t)(q->list.phases - 1);
    step.first_item = q->phase_items;
    q->list.steps[q->list.count++] = step;
    q->phase_items += step.items;
}

fence cuda_mark(struct device *device)
{
    return cuda_of(device)->queue.enqueued;
}

static bool has_signalled(const struct cuda_queue *q, fence mark)
{
    return atomic_load_explicit((const _Atomic uint64_t *)q->staging, memory_order_acquire) >= mark;
}

/* The signal comes sooner than the driver's answer, which is only for failures. */
static void await_signal(struct cuda_device *cuda, fence mark)
{
    for (uint32_t looks = 0; looks < LOOKS; looks++)
        if (has_signalled(&cuda->queue, mark))
            return;
    for (double start = os_seconds();
         !has_signalled(&cuda->queue, mark) && !cuda->driver->is_idle(cuda->driver);)
        if (os_seconds() - start > SPIN_SECONDS)
            usleep(20);
}

void cuda_wait(struct device *device, fence mark)
{
    struct cuda_device *cuda = cuda_of(device);
    struct cuda_queue *q = &cuda->queue;
    if (has_signalled(q, mark))
        return;
    if (q->phase_items > LONE_ITEMS)
        launch_steps(cuda);
    q->list.signal = (uint64_t *)q->staging_as_seen;
    q->list.serial = q->enqueued;
    launch_steps(cuda);
    await_signal(cuda, q->enqueued);
    for (const struct pending_read *read = q->reads; read < q->reads + q->read_count; read++)
        memcpy(read->to, q->staging + read->offset, read->bytes);
    q->read_count = 0;
    q->staged = SIGNAL_BYTES;
}

void cuda_copy(struct device *device, buffer *to, const buffer *from, uint64_t bytes)
{
    bool words = ((uintptr_t)to | (uintptr_t)from | bytes) % sizeof(float) == 0;
    for (uint64_t done = 0; done < bytes; done += COPY_LIMIT) {
        uint32_t width = (uint32_t)(MIN(bytes - done, COPY_LIMIT) / (words ? sizeof(float) : 1));
        queue_step(cuda_of(device),
                   (struct step){words ? STEP_COPY : STEP_COPY_BYTES,
                                 .output = {buffer_at(to, done), 1, width, 0},
                                 .input = {from ? buffer_at(from, done) : NULL, !!from, width, 0}});
    }
}

/* Returns an offset in the staging buffer. */
static uint64_t stage(struct cuda_device *cuda, uint64_t bytes)
{
    struct cuda_queue *q = &cuda->queue;
    if (q->staged + bytes > STAGING_BYTES || q->read_count == READ_LIMIT) {
        cuda_finish(cuda);
        q->staged = SIGNAL_BYTES;
        q->read_count = 0;
    }
    uint64_t offset = q->staged;
    q->staged += round_up(bytes, 128);
    return offset;
}

void cuda_write(struct device *device, buffer *to, const void *from, uint64_t bytes)
{
    struct cuda_device *cuda = cuda_of(device);
    if (bytes <= sizeof(uint32_t[STEP_WORDS]) && ((uintptr_t)to | bytes) % sizeof(uint32_t) == 0) {
        struct step step = {STEP_WRITE, .output = rows_over(to, bytes)};
        memcpy(step.words, from, bytes);
        queue_step(cuda, step);
        return;
    }
    for (uint64_t done = 0; done < bytes; done += TRANSFER_LIMIT) {
        uint64_t length = MIN(bytes - done, TRANSFER_LIMIT), offset = stage(cuda, length);
        memcpy(cuda->queue.staging + offset, (const char *)from + done, length);
        cuda_copy(device, buffer_at(to, done), buffer_at(cuda->queue.staging_as_seen, offset), length);
    }
}

void cuda_read(struct device *device, void *to, const buffer *from, uint64_t bytes)
{
    struct cuda_device *cuda = cuda_of(device);
    struct cuda_queue *q = &cuda->queue;
    for (uint64_t done = 0; done < bytes; done += TRANSFER_LIMIT) {
        uint64_t length = MIN(bytes - done, TRANSFER_LIMIT), offset = stage(cuda, length);
        cuda_copy(device, buffer_at(q->staging_as_seen, offset), buffer_at(from, done), length);
        q->reads[q->read_count++] = (struct pending_read){(char *)to + done, offset, length};
    }
}

buffer *queue_list(struct cuda_device *cuda, const void *array, uint64_t bytes)
{
    struct cuda_queue *q = &cuda->queue;
    if (bytes > LIST_BYTES / 3) {
        error_set(&cuda->failure, SL_ERROR_UNSUPPORTED, "a pass is too large for the GPU; lower --max-batch");
        return cuda->lists;
    }
    if (q->listed % LIST_BYTES + bytes > LIST_BYTES)
        q->listed = round_up(q->listed, LIST_BYTES);
    buffer *copy = buffer_at(cuda->lists, q->listed % LIST_BYTES);
    q->listed += round_up(bytes, 16);
    cuda_write(&cuda->device, copy, array, bytes);
    return copy;
}
