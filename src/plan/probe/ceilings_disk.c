/* The disk's ceiling: the engine's own reader, kept as busy as a ring of slabs keeps it. */
#include "base/os/os.h"
#include "base/sample_file.h"
#include "plan/probe/ceilings.h"
#include "store/io/reader.h"

#include <string.h>
#include <unistd.h>

enum { DEPTH = 16, PIECE_BYTES = 2 * MIB, TRIALS = 3, SAMPLE_LIMIT = 512 * MIB };

struct stream {
    struct source *disk;
    struct file_range next;
    uint64_t file_size, slot_bytes;
    uint32_t depth;
    buffer *slots;
    struct io_completion arrivals[DEPTH];
};

static void request(struct stream *stream, uint32_t slot)
{
    if (stream->next.offset + stream->next.bytes > stream->file_size)
        stream->next.offset = 0;
    stream->disk->start(stream->disk, stream->next, buffer_at(stream->slots, slot * stream->slot_bytes),
                        &stream->arrivals[slot]);
    stream->next.offset += stream->slot_bytes;
}

/* Starts and ends with nothing in flight, so every byte that it counts was read on its clock. */
static bool run_trial(struct stream *stream, double seconds, double *rate, sl_error *error)
{
    struct source *disk = stream->disk;
    uint64_t before = disk->bytes_requested;
    double start = os_seconds();
    bool ok = true;
    for (uint32_t i = 0; ok && (i < stream->depth || os_seconds() < start + seconds); i++) {
        ok = source_await(disk, &stream->arrivals[i % stream->depth], error);
        if (ok)
            request(stream, i % stream->depth);
    }
    for (uint32_t slot = 0; slot < stream->depth; slot++)
        ok &= source_await(disk, &stream->arrivals[slot], error);
    *rate = (double)(disk->bytes_requested - before) / (os_seconds() - start);
    return ok;
}

static bool run_trials(struct probe *probe, struct stream *stream, double seconds)
{
    double best = 0, deadline = os_seconds() + seconds;
    for (uint32_t trial = 0; trial < TRIALS && (!trial || os_seconds() < deadline); trial++) {
        double rate;
        stream->next.offset = round_down(stream->file_size / TRIALS * trial, ALIGNMENT);
        if (!run_trial(stream, seconds / TRIALS, &rate, probe->error))
            return false;
        best = MAX(best, rate);
    }
    /* A short trial ends a little under a limit that a long run would reach. */
    double limit = (double)probe->options->read_limit;
    probe->ceilings->disk = limit > 0 && best > 0.8 * limit ? limit : best;
    probe->ceilings->io = stream->disk->name;
    return true;
}

/* Smaller than a slab where the budget is tight, or where the read limit would make a trial overrun. */
static uint64_t piece_bytes(const struct probe *probe, double seconds)
{
    double bytes = (double)MIN(PIECE_BYTES, probe_room(&probe->ledger, ALIGNMENT) / 4);
    if (probe->options->read_limit)
        bytes = MIN(bytes, (double)probe->options->read_limit * seconds / (TRIALS * DEPTH * 4));
    return MAX(round_down((uint64_t)bytes, ALIGNMENT), ALIGNMENT);
}

static bool measure_file(struct probe *probe, const struct catalog_file *file, double seconds)
{
    const sl_engine_options *options = probe->options;
    struct stream stream = {.file_size = file->size, .slot_bytes = piece_bytes(probe, seconds)};
    stream.next.bytes = MIN(stream.slot_bytes, file->size);
    uint64_t reach = MIN(probe_room(&probe->ledger, stream.slot_bytes), file->size);
    stream.depth = (uint32_t)MIN(divide_up(reach, stream.slot_bytes), DEPTH);

    uint64_t bytes = stream.depth * stream.slot_bytes;
    stream.slots = ledger_map(&probe->ledger, bytes, probe->error);
    if (!stream.slots)
        return false;
    memset(cpu_memory(stream.slots), 1, bytes); /* page faults are not the disk's */
    stream.disk = reader_open(
        file, 1, (struct reader_options){options->io, options->read_limit, .observer = options->observer},
        probe->error);
    bool ok = stream.disk && run_trials(probe, &stream, seconds);
    if (stream.disk)
        stream.disk->close(stream.disk);
    ledger_unmap(&probe->ledger, stream.slots, bytes);
    return ok;
}

static bool measure_sample(struct probe *probe, double seconds)
{
    struct sample_file sample;
    uint64_t bytes = (uint64_t)MIN(seconds * SAMPLE_LIMIT, SAMPLE_LIMIT);
    if (!sample_file_create(&sample, bytes, probe->options->observer, probe->error))
        return false;
    bool ok = measure_file(probe, &(struct catalog_file){sample.path, sample.fd, sample.size}, seconds);
    close(sample.fd);
    return ok;
}

bool ceilings_measure_disk(struct probe *probe, double seconds)
{
    const struct catalog *catalog = probe->catalog;
    if (!catalog)
        return measure_sample(probe, seconds);
    const struct catalog_file *largest = catalog->files;
    for (size_t i = 1; i < catalog->file_count; i++)
        if (catalog->files[i].size > largest->size)
            largest = &catalog->files[i];
    return measure_file(probe, largest, seconds);
}
