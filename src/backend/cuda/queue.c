/* The order of work on the GPU.
 *
 * A launch costs microseconds, which is more than most operations on a few rows take. So row operations are
 * gathered into a list for one launch. The list is cut into phases wherever an operation depends on an
 * earlier one. A list of several phases runs in one block, with a barrier between them.
 *
 * Reads and writes are row operations too, through a pinned staging buffer, because the copy engines are busy
 * with weights. */
#include "backend/cuda/cuda_device.h"

#include "base/os/os.h"

#include <string.h>
#include <unistd.h>

enum {
    ONE_BLOCK_ITEMS = 2 * ROW_OP_WARPS, /* for more, one block would take longer than another launch */
    SIGNAL_BYTES = 256,
    TRANSFER_LIMIT = STAGING_BYTES / 2,
    COPY_LIMIT = GIB,
    HEARTBEAT_LAUNCHES = 120,
    /* After a wait the GPU is idle, so the first batch of launches is short. Each further one is longer,
     * since the host enqueues several times as fast as the GPU runs. */
    FIRST_BATCH = 16,
    BATCH_GROWTH = 3,
    /* With so many blocks a kernel outlasts its launch, and gains nothing from a graph. */
    LONG_KERNEL_BLOCKS_PER_SM = 64,
};

/* A wait asks the driver for failures this often, and after that long it sleeps between polls. */
static const double QUERY_SECONDS = 2e-4, SPIN_SECONDS = 5e-3;

bool queue_open(struct cuda_device *cuda, sl_error *error)
{
    struct cuda_queue *q = &cuda->queue;
    q->staged = SIGNAL_BYTES;
    q->held_limit = FIRST_BATCH;
    if (!graphs_open(&q->graphs, cuda->driver, error))
        return false;
    q->staging = os_map(STAGING_BYTES);
    if (q->staging)
        q->staging_on_gpu = cuda->device.copies->pin(cuda->device.copies, q->staging, STAGING_BYTES);
    return q->staging_on_gpu ||
           FAIL(error, SL_ERROR_MEMORY, "the system will not pin memory for the GPU; use --device cpu");
}

void queue_close(struct cuda_device *cuda)
{
    struct cuda_queue *q = &cuda->queue;
    if (q->staging_on_gpu) {
        cuda_finish(&cuda->device);
        while (!cuda->driver->is_idle(cuda->driver))
            watchdog_look(&q->watchdog, cuda->driver, q->enqueued);
        cuda->device.copies->unpin(cuda->device.copies, q->staging);
    }
    graphs_close(&q->graphs);
    if (q->staging)
        os_unmap(q->staging, STAGING_BYTES);
}

static void launch(struct cuda_device *cuda, enum kernel kernel, struct launch_grid grid,
                   uint32_t shared_bytes, const void *argument)
{
    struct cuda_queue *q = &cuda->queue;
    graphs_hold(&q->graphs, &(struct launch){kernel, grid, shared_bytes, argument});
    q->launches++;
    bool is_long =
        (uint64_t)grid.x * grid.y * grid.z >= (uint64_t)LONG_KERNEL_BLOCKS_PER_SM * cuda->gpu->sm_count;
    if (q->graphs.held.count < q->held_limit && !is_long)
        return;
    graphs_submit(&q->graphs);
    q->held_limit = MIN(q->held_limit * BATCH_GROWTH, HELD_LIMIT);
}

static void launch_row_ops(struct cuda_device *cuda)
{
    struct cuda_queue *q = &cuda->queue;
    uint64_t blocks = q->phase_items > ONE_BLOCK_ITEMS ? divide_up(q->phase_items, ROW_OP_WARPS) : 1;
    if (q->list.count || q->list.signal.word)
        launch(cuda, KERNEL_run_row_ops,
               (struct launch_grid){(uint32_t)MIN(blocks, cuda->gpu->sm_count), 1, 1}, 0, &q->list);
    /* Leftovers would look like changed arguments to a graph. */
    memset(&q->list, 0, offsetof(struct row_op_list, ops) + q->list.count * sizeof *q->list.ops);
    q->phase_start = q->phase_items = 0;
}

void queue_submit(struct cuda_device *cuda)
{
    chain_end(cuda);
    launch_row_ops(cuda);
    graphs_submit(&cuda->queue.graphs);
    cuda->queue.held_limit = FIRST_BATCH;
}

/* Waiting */

struct host_signal queue_signal(struct cuda_device *cuda, uint64_t serial)
{
    cuda->queue.launches = 0;
    return (struct host_signal){(uint64_t *)cuda->queue.staging_on_gpu, serial};
}

static void send_signal(struct cuda_device *cuda)
{
    struct cuda_queue *q = &cuda->queue;
    if (q->phase_items > ONE_BLOCK_ITEMS)
        launch_row_ops(cuda);
    q->list.signal = queue_signal(cuda, q->enqueued);
    launch_row_ops(cuda);
    graphs_submit(&q->graphs);
}

static uint64_t finished_count(const struct cuda_queue *q)
{
    return atomic_load_explicit((const _Atomic uint64_t *)q->staging, memory_order_acquire);
}

/* The word that the GPU writes shows sooner than the driver's answer. The driver is asked only so that a
 * failure ends the wait. */
bool queue_has_passed(struct cuda_device *cuda, uint64_t serial)
{
    struct cuda_queue *q = &cuda->queue;
    uint64_t finished = finished_count(q);
    if (finished >= serial || cuda->driver->failure) {
        q->next_query = 0;
        return true;
    }
    double now = os_seconds();
    if (now < q->next_query)
        return false;
    if (q->next_query) {
        cuda->driver->is_idle(cuda->driver);
        watchdog_look(&q->watchdog, cuda->driver, finished);
    }
    q->next_query = now + QUERY_SECONDS;
    return false;
}

static void await_signal(struct cuda_device *cuda, uint64_t serial)
{
    for (double start = os_seconds(); !queue_has_passed(cuda, serial);)
        if (os_seconds() - start > SPIN_SECONDS)
            usleep(20);
}

/* Heartbeats feed the watchdog. Waiting for old ones keeps the driver's queue from filling, for a launch
 * would then block, and for ever if the GPU hung. */
static void beat(struct cuda_device *cuda)
{
    struct cuda_queue *q = &cuda->queue;
    if (q->launches < HEARTBEAT_LAUNCHES)
        return;
    send_signal(cuda);
    uint64_t *oldest = &q->heartbeats[q->heartbeat_count++ % HEARTBEATS];
    await_signal(cuda, *oldest);
    *oldest = q->enqueued;
}

void cuda_finish(struct device *device)
{
    struct cuda_device *cuda = cuda_of(device);
    struct cuda_queue *q = &cuda->queue;
    chain_end(cuda);
    if (finished_count(q) < q->enqueued) {
        send_signal(cuda);
        await_signal(cuda, q->enqueued);
    }
    for (const struct pending_read *read = q->reads; read < q->reads + q->read_count; read++)
        memcpy(read->to, q->staging + read->offset, read->bytes);
    q->read_count = 0;
    q->staged = SIGNAL_BYTES;
    q->held_limit = FIRST_BATCH;
}

/* Operations */

void queue_launch_shared(struct cuda_device *cuda, enum kernel kernel, struct launch_grid grid,
                         uint32_t shared_bytes, const void *argument)
{
    chain_end(cuda);
    if (!grid.x || !grid.y || !grid.z || cuda->failure.status)
        return;
    beat(cuda);
    launch_row_ops(cuda);
    launch(cuda, kernel, grid, shared_bytes, argument);
    cuda->queue.enqueued++;
}

static struct address_range addresses_of(struct rows rows)
{
    uint64_t floats = rows.count ? (uint64_t)(rows.count - 1) * rows.stride + rows.width : 0;
    return (struct address_range){(uintptr_t)rows.data, (uintptr_t)rows.data + floats * sizeof(float)};
}

bool rows_overlap(struct rows a, struct rows b)
{
    return addresses_of(a).start < addresses_of(b).end && addresses_of(b).start < addresses_of(a).end;
}

static bool touches(const struct row_op *op, struct rows rows)
{
    return rows_overlap(op->output, rows) ||
           (op->kind != ROW_WRITE && (rows_overlap(op->input, rows) || rows_overlap(op->other, rows)));
}

static bool must_wait(const struct cuda_queue *q, const struct row_op *op)
{
    for (const struct row_op *other = q->list.ops + q->phase_start; other < q->list.ops + q->list.count;
         other++)
        if (touches(op, other->output) || touches(other, op->output))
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

/* Merges an operation on one row into the one before it. Heads and streams come one by one with a row each,
 * and a launch takes longer the longer its list is. */
static bool merge_with_last(struct cuda_queue *q, const struct row_op *op)
{
    if (!q->list.count || (op->kind != ROW_QUANTIZE && op->kind != ROW_COPY))
        return false;
    struct row_op *last = &q->list.ops[q->list.count - 1], merged = *last;
    bool in_front = (uintptr_t)op->output.data < (uintptr_t)last->output.data;
    if (op->kind != last->kind || op->int_arg != last->int_arg ||
        !extend(&merged.output, op->output, in_front) || !extend(&merged.input, op->input, in_front) ||
        !extend(&merged.other, op->other, in_front))
        return false;
    merged.items += op->items;
    *last = merged;
    return true;
}

void queue_row_op(struct cuda_device *cuda, struct row_op op)
{
    struct cuda_queue *q = &cuda->queue;
    if (!op.pieces)
        op.pieces = (uint32_t)divide_up(op.output.width, PIECE);
    if (!op.items)
        op.items = op.output.count * op.pieces;
    if (!op.items || cuda->failure.status)
        return;
    chain_end(cuda);
    beat(cuda);
    bool waits = must_wait(q, &op);
    bool needs_one_block = waits || q->phase_start;
    uint32_t items = waits ? MAX(q->phase_items, op.items) : q->phase_items + op.items;
    bool fits = !needs_one_block || items <= ONE_BLOCK_ITEMS;
    q->enqueued++;
    if (fits && !waits && merge_with_last(q, &op)) {
        q->phase_items = items;
        return;
    }
    if (!fits || q->list.count == ROW_OP_LIMIT) {
        launch_row_ops(cuda);
    } else if (waits) {
        q->phase_start = q->list.count;
        q->phase_items = 0;
    }
    if (q->list.count == q->phase_start)
        q->list.phases++;
    op.phase = (uint8_t)(q->list.phases - 1);
    op.first_item = q->phase_items;
    q->list.ops[q->list.count++] = op;
    q->phase_items += op.items;
}

void cuda_copy(struct device *device, buffer *to, const buffer *from, uint64_t bytes)
{
    bool words = ((uintptr_t)to | (uintptr_t)from | bytes) % sizeof(float) == 0;
    for (uint64_t done = 0; done < bytes; done += COPY_LIMIT) {
        uint32_t width = (uint32_t)(MIN(bytes - done, COPY_LIMIT) / (words ? sizeof(float) : 1));
        struct row_op op = {words ? ROW_COPY : ROW_COPY_BYTES, .output = {buffer_at(to, done), 1, width, 0}};
        if (from)
            op.input = (struct rows){buffer_at(from, done), 1, width, 0};
        queue_row_op(cuda_of(device), op);
    }
}

/* Takes room in the staging buffer, and returns its offset. If the buffer is full, it waits for the GPU. */
static uint64_t stage(struct cuda_device *cuda, uint64_t bytes)
{
    struct cuda_queue *q = &cuda->queue;
    if (q->staged + bytes > STAGING_BYTES || q->read_count == READ_LIMIT)
        cuda_finish(&cuda->device);
    uint64_t offset = q->staged;
    q->staged += round_up(bytes, 128);
    return offset;
}

void cuda_write(struct device *device, buffer *to, const void *from, uint64_t bytes)
{
    struct cuda_device *cuda = cuda_of(device);
    if (bytes <= sizeof(uint32_t[ROW_OP_WORDS]) && ((uintptr_t)to | bytes) % sizeof(uint32_t) == 0) {
        if (chain_write(cuda, to, from, (uint32_t)(bytes / sizeof(uint32_t))))
            return;
        struct row_op op = {ROW_WRITE, .output = rows_over(to, bytes)};
        memcpy(op.words, from, bytes);
        queue_row_op(cuda, op);
        return;
    }
    for (uint64_t done = 0; done < bytes; done += TRANSFER_LIMIT) {
        uint64_t length = MIN(bytes - done, TRANSFER_LIMIT), offset = stage(cuda, length);
        memcpy(cuda->queue.staging + offset, (const char *)from + done, length);
        cuda_copy(device, buffer_at(to, done), buffer_at(cuda->queue.staging_on_gpu, offset), length);
    }
}

void cuda_read(struct device *device, void *to, const buffer *from, uint64_t bytes)
{
    struct cuda_device *cuda = cuda_of(device);
    struct cuda_queue *q = &cuda->queue;
    for (uint64_t done = 0; done < bytes; done += TRANSFER_LIMIT) {
        uint64_t length = MIN(bytes - done, TRANSFER_LIMIT), offset = stage(cuda, length);
        cuda_copy(device, buffer_at(q->staging_on_gpu, offset), buffer_at(from, done), length);
        q->reads[q->read_count++] = (struct pending_read){(char *)to + done, offset, length};
    }
}

buffer *queue_upload(struct cuda_device *cuda, const void *array, uint64_t bytes)
{
    struct cuda_queue *q = &cuda->queue;
    if (bytes > UPLOAD_BYTES / 3) {
        error_set(&cuda->failure, SL_ERROR_UNSUPPORTED, "a pass is too large for the GPU; lower --max-batch");
        return cuda->uploads;
    }
    if (q->uploaded % UPLOAD_BYTES + bytes > UPLOAD_BYTES)
        q->uploaded = round_up(q->uploaded, UPLOAD_BYTES);
    buffer *copy = buffer_at(cuda->uploads, q->uploaded % UPLOAD_BYTES);
    q->uploaded += round_up(bytes, 16);
    cuda_write(&cuda->device, copy, array, bytes);
    return copy;
}
