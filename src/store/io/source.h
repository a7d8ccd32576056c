/* Where a store gets its bytes: the tier below it. For the CPU's store that is the disk (reader.h), and
 * for a GPU's the host (relay.h).
 *
 * Transfers run in the background, but their ends are noted only inside `poll` and `wait`, on the one thread
 * that uses the source. So nothing above needs a lock. */
#pragma once

#include "backend/device.h"
#include "base/arith.h"

/* Direct I/O wants offsets, lengths and addresses in multiples of the device's block, and this covers all. */
enum { ALIGNMENT = 4096 };

struct file_range {
    uint32_t file;
    uint64_t offset, bytes;
};

/* A range is moved with the aligned blocks that it touches: `span` bytes, of which it skips `lead`. */
static inline uint64_t range_lead(struct file_range range)
{
    return range.offset % ALIGNMENT;
}

static inline uint64_t range_span(struct file_range range)
{
    return round_up(range_lead(range) + range.bytes, ALIGNMENT);
}

/* Ranges that are wanted together lie in memory span after span. An empty one is all zeros, and takes no room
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

/* Where each one's bytes are, when the first span is at `place`. NULL for an empty one. */
static inline void ranges_locate(const struct file_range *ranges, size_t count, const buffer *place,
                                 const buffer **data)
{
    for (size_t i = 0; i < count; place = buffer_at(place, range_span(ranges[i++])))
        data[i] = ranges[i].bytes ? buffer_at(place, range_lead(ranges[i])) : NULL;
}

/* Follows one or more transfers. It must not move while any is pending. */
struct io_completion {
    uint32_t pending;
    int failure; /* zero, or the source's code for what went wrong */
    uint32_t failed_file;
};

/* Ranges that are wanted together. A source that keeps things knows them again by their kind and number. */
struct io_item {
    const struct file_range *ranges;
    uint32_t count;
    enum { ITEM_EMBEDDING_ROW, ITEM_SLAB, ITEM_EXPERT } kind;
    uint32_t number;
};

struct source {
    const char *name;
    uint32_t in_flight;
    uint64_t bytes_requested;
    double seconds_waited;

    /* The transfer may not begin before the next `poll` or `wait`. `to` is aligned. */
    void (*start)(struct source *, struct file_range range, buffer *to, struct io_completion *completion);
    /* A source that keeps things has these two in place of `start`. The second tells it of a bundle that the
     * next transfer will overwrite. */
    void (*start_item)(struct source *, struct io_item item, buffer *to, struct io_completion *completion);
    void (*take_back)(struct source *, uint32_t expert, const buffer *from);
    void (*poll)(struct source *);
    /* Returns when at least one transfer has ended. Some must be in flight. */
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
    for (size_t i = 0; i < item.count; place = buffer_at(place, range_span(item.ranges[i++])))
        if (item.ranges[i].bytes)
            source->start(source, item.ranges[i], place, completion);
}

static inline void source_finish(struct source *source, const struct io_completion *completion)
{
    while (completion->pending)
        source->wait(source);
}

/* Waits, and then says whether the bytes are good. */
static inline bool source_await(struct source *source, const struct io_completion *completion,
                                sl_error *error)
{
    source_finish(source, completion);
    if (completion->failure)
        source->explain(source, completion, error);
    return !completion->failure;
}
