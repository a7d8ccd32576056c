/* The disk by itself, the arithmetic by itself, and the two at once. They slow each other where they share
 * the memory's bandwidth or, as a virtual disk does, the cores. */
#include "base/os/os.h"
#include "plan/probe/speeds_rig.h"
#include "store/io/reader.h"

#include <math.h>

/* Between a part of an expert and a slab. */
enum { PIECE_BYTES = MIB, DEPTH_LIMIT = 32, BURST_READS = 3, ROWS_A_THREAD = 1024 };

static const double TURN_SECONDS = 0.08;

struct flow {
    struct rig *rig;
    struct source *disk;
    uint64_t piece, pieces, dice;
    uint32_t depth;
    struct io_completion arrivals[DEPTH_LIMIT];
    struct tally reads_alone, reads_together, compute_alone, compute_together, bursts;
    sl_error *error;
};

/* From anywhere in the file, as experts are. No cache below the file system then has it by reading ahead. */
static void request(struct flow *flow, uint32_t slot)
{
    flow->dice = flow->dice * 6364136223846793005U + 1442695040888963407U;
    struct file_range range = {0, (flow->dice >> 32) % flow->pieces * flow->piece, flow->piece};
    flow->disk->start(flow->disk, range, buffer_at(flow->rig->landing, slot * PIECE_BYTES),
                      &flow->arrivals[slot]);
}

static bool drain(struct flow *flow)
{
    bool ok = true;
    for (uint32_t slot = 0; slot < flow->depth; slot++)
        ok &= source_await(flow->disk, &flow->arrivals[slot], flow->error);
    return ok;
}

static double compute(struct flow *flow)
{
    return rig_multiply(flow->rig, DTYPE_Q4_K, ROWS_A_THREAD * flow->rig->order->options->threads, 1);
}

/* Keeps the ring full, as a pass does. It starts and ends with nothing in flight. */
static bool stream(struct flow *flow, double seconds, bool computing)
{
    struct source *disk = flow->disk;
    uint64_t before = disk->bytes_requested;
    double start = os_seconds(), weights = 0;
    for (uint32_t slot = 0; slot < flow->depth; slot++)
        request(flow, slot);
    for (uint32_t oldest = 0; disk->in_flight;) {
        disk->poll(disk);
        if (computing)
            weights += compute(flow);
        else if (disk->in_flight)
            disk->wait(disk);
        disk->poll(disk);
        for (; !flow->arrivals[oldest].pending && os_seconds() < start + seconds;
             oldest = (oldest + 1) % flow->depth)
            request(flow, oldest);
    }
    seconds = os_seconds() - start;
    tally_add(computing ? &flow->reads_together : &flow->reads_alone,
              (double)(disk->bytes_requested - before), seconds);
    if (computing)
        tally_add(&flow->compute_together, weights, seconds);
    return drain(flow);
}

static void compute_alone(struct flow *flow, double seconds)
{
    double start = os_seconds(), weights = 0;
    do
        weights += compute(flow);
    while (os_seconds() < start + seconds);
    tally_add(&flow->compute_alone, weights, os_seconds() - start);
}

/* A wait for a few reads and then arithmetic, as at a layer with a miss. Threads that have waited are slow to
 * start, so all of that is timed. */
static bool alternate(struct flow *flow, double seconds)
{
    double deadline = os_seconds() + seconds;
    do {
        double start = os_seconds();
        for (uint32_t slot = 0; slot < MIN(BURST_READS, flow->depth); slot++)
            request(flow, slot);
        if (!drain(flow))
            return false;
        double usual = compute(flow) / tally_rate(flow->compute_alone);
        tally_add(&flow->bursts, 1, os_seconds() - start - usual);
    } while (os_seconds() < deadline);
    return true;
}

static bool take_turns(struct flow *flow, double seconds)
{
    double deadline = os_seconds() + seconds, turn = fmin(TURN_SECONDS, seconds / 4);
    do {
        compute_alone(flow, turn / 2);
        if (!stream(flow, turn, false) || !stream(flow, turn, true) || !alternate(flow, turn))
            return false;
    } while (os_seconds() + turn < deadline);
    return true;
}

bool speeds_measure_disk(struct rig *rig, double seconds, struct disk_speeds *out, sl_error *error)
{
    const struct speeds_order *order = rig->order;
    struct flow flow = {rig, .piece = MIN(PIECE_BYTES, order->file->size), .dice = os_random(),
                        .depth = (uint32_t)MIN(rig->landing_bytes / PIECE_BYTES, DEPTH_LIMIT),
                        .error = error};
    flow.pieces = order->file->size / flow.piece;
    flow.disk =
        reader_open(order->file, 1,
                    (struct reader_options){order->options->io, .observer = order->options->observer}, error);
    if (!flow.disk)
        return false;
    bool ok = take_turns(&flow, seconds);
    flow.disk->close(flow.disk);
    if (!ok)
        return false;
    out->alone = tally_rate(flow.reads_alone);
    out->together = fmin(tally_rate(flow.reads_together), out->alone);
    out->compute_kept = fmin(tally_rate(flow.compute_together) / tally_rate(flow.compute_alone), 1);
    double burst_bytes = (double)(MIN(BURST_READS, flow.depth) * flow.piece);
    out->latency = fmax(1 / tally_rate(flow.bursts) - burst_bytes / out->alone, 0);
    return true;
}
