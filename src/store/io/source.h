/* A source is the tier that a store reads from: the disk (reader.h) for the CPU's store, and the host cache
 * (host_cache.h) for a GPU's.
 *
 * Transfers run in the background, but they complete only inside `poll` and `wait`, on the one thread that
 * uses the source. So its callers need no locks. */
#pragma once

#include "backend/device.h"
#include "base/arith.h"

/* Direct I/O needs offsets, lengths and addresses in multiples of the disk's block size. This is a multiple
 * of every usual size. */
enum { ALIGNMENT = 4096 };

struct file_range {
    uint32_t file;
    uint64_t offset, bytes;
};

/* A range is read as the aligned blocks that it touches. Those are its span, and its own bytes start `lead`
 * bytes in. */
static inline uint64_t range_lead(struct file_range range)
{
    return range.offset % ALIGNMENT;
}

static inline uint64_t range_span(struct file_range range)
{
    return round_up(range_lead(range) + range.bytes, ALIGNMENT);
}

/* Ranges that are read together lie in memory span after span. An empty range is all zeros, and takes no room
 * and no read. */
static inline uint64_t ranges_span(const struct file_range *ranges, size_t count)
{
    uint64_t span = 0;
    for (size_t i = 0; i < count; i++)
        span += range_span(ranges[i]);
    return span;
}

static inline uint64_t ranges_bytes(const struct file_range *ranges, size_t count)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += ranges[i].bytes;
    return bytes;
}

/* Finds each range's own bytes, given that the first span is at `place`. An empty range gets NULL. */
static inline void ranges_locate(const struct file_range *ranges, size_t count, const buffer *place,
                                 const buffer **data)
{
    for (size_t i = 0; i < count; i++) {
        data[i] = ranges[i].bytes ? buffer_at(place, range_lead(ranges[i])) : NULL;
        place = buffer_at(place, range_span(ranges[i]));
    }
}

/* Tracks one or more transfers. It must stay at its address while any is pending. */
struct io_completion {
    uint32_t pending;
    int failure; /* zero, or the source's code for what went wrong */
    uint32_t failed_file;
};

/* Ranges that are read together. A caching source recognizes them by `kind` and `id`. */
struct io_item {
    const struct file_range *ranges;
    uint32_t count;
    enum { IO_EMBEDDING_ROW, IO_SLAB, IO_EXPERT } kind;
    uint32_t id; /* for a row, its place in its batch */
};

struct source {
    const char *name;
    uint32_t in_flight;
    uint64_t bytes_requested;
    double seconds_waited;

    /* Queues a transfer to the aligned address `to`. It might not begin until the next `poll` or `wait`. */
    void (*start)(struct source *, struct file_range range, buffer *to, struct io_completion *completion);
    /* A caching source has these two in place of `start`. `write_back` offers it an expert that the next
     * transfer will overwrite. */
    void (*start_item)(struct source *, struct io_item item, buffer *to, struct io_completion *completion);
    void (*write_back)(struct source *, uint32_t expert, const buffer *from);
    void (*poll)(struct source *);
    /* Blocks until a transfer completes. At least one must be in flight. */
    void (*wait)(struct source *);
    void (*explain)(struct source *, const struct io_completion *failed, sl_error *error);
    void (*close)(struct source *);
};

static inline void source_start_item(struct source *source, struct io_item item, buffer *place,
                                     struct io_completion *completion)
{
    if (source->start_item) {
        source->start_item(source, item, place, completion);
        return;
    }
    for (size_t i = 0; i < item.count; i++) {
        if (item.ranges[i].bytes)
            source->start(source, item.ranges[i], place, completion);
        place = buffer_at(place, range_span(item.ranges[i]));
    }
}

static inline void source_finish(struct source *source, const struct io_completion *completion)
{
    while (completion->pending)
        source->wait(source);
}

/* Waits as source_finish does, and turns a failure into an error. */
static inline bool source_await(struct source *source, const struct io_completion *completion,
                                sl_error *error)
{
    source_finish(source, completion);
    if (completion->failure)
        source->explain(source, completion, error);
    return !completion->failure;
}
