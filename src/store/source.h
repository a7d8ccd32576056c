/* Where a store gets its bytes: the tier below it. For the CPU's store that is the disk (reader.h).
 *
 * Transfers run in the background, but their ends are noted only inside `poll` and `wait`, on the one thread
 * that uses the source. So nothing above needs a lock. */
#pragma once

#include "base/arith.h"
#include "kernels/device.h"

/* Direct I/O wants offsets, lengths and addresses in multiples of the device's block, and this covers all. */
enum { ALIGNMENT = 4096 };

struct range {
    uint32_t file;
    uint64_t offset, bytes;
};

/* A range is moved with the aligned blocks that it touches: `span` bytes, of which it skips `lead`. */
static inline uint64_t range_lead(struct range range)
{
    return range.offset % ALIGNMENT;
}

static inline uint64_t range_span(struct range range)
{
    return round_up(range_lead(range) + range.bytes, ALIGNMENT);
}

/* Follows one or more transfers. It must not move while any is pending. */
struct arrival {
    uint32_t pending;
    int failure; /* zero, or the source's code for what went wrong */
    uint32_t failed_file;
};

struct source {
    const char *name;
    uint32_t in_flight;
    uint64_t bytes_requested;
    double seconds_waited;

    /* The transfer may not begin before the next `poll` or `wait`. `to` is aligned. */
    void (*start)(struct source *, struct range range, buffer *to, struct arrival *arrival);
    void (*poll)(struct source *);
    /* Returns when at least one transfer has ended. Some must be in flight. */
    void (*wait)(struct source *);
    void (*explain)(struct source *, const struct arrival *failed, sl_error *error);
    void (*close)(struct source *);
};

static inline void source_finish(struct source *source, const struct arrival *arrival)
{
    while (arrival->pending)
        source->wait(source);
}

/* Waits, and then says whether the bytes are good. */
static inline bool source_await(struct source *source, const struct arrival *arrival, sl_error *error)
{
    source_finish(source, arrival);
    if (arrival->failure)
        source->explain(source, arrival, error);
    return !arrival->failure;
}
