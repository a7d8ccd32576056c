/* The spill file, for KV pages that exceed the KV budget. It has no name, so it vanishes with the process,
 * and nothing of it stays in the page cache. Pages are written whole, as records. They are read back a
 * layer's piece at a time, through a ring of slots, in the order of the requests. One thread uses a spill
 * file. */
#pragma once

#include "base/temporary.h"
#include "store/io/reader.h"

enum { SPILL_SLOT_LEAST = 4, SPILL_SLOT_LIMIT = 128 };

struct spill_options {
    struct reader_options reading;
    uint64_t *bytes_read;    /* a counter that reads are added to */
    struct disk_rival rival; /* must outlive the last spill_put */
};

struct spill;

/* The room in a slot for a piece at this offset in its record. Reads round outward to the alignment. */
static inline uint64_t spill_read_bytes(uint64_t offset, uint64_t bytes)
{
    return range_span((struct file_range){.offset = offset, .bytes = bytes});
}

/* Makes the file in the user's cache folder. It charges READER_BYTES and the ring to the ledger. */
struct spill *spill_open(struct spill_options options, uint64_t slot_bytes, uint32_t slots,
                         struct ledger *ledger, sl_error *error);
void spill_close(struct spill *spill);

/* Writes a record, and returns its aligned offset. Its memory must be aligned and padded to ALIGNMENT. */
bool spill_put(struct spill *spill, const buffer *record, uint64_t bytes, uint64_t *offset, sl_error *error);

/* Frees a record's space for a later one. */
void spill_drop(struct spill *spill, uint64_t offset, uint64_t bytes);

/* Waits for the reads in flight, and forgets all requests. */
void spill_reset(struct spill *spill);

/* Requests a piece, whose spill_read_bytes must fit a slot. Returns false if the ring is full. */
bool spill_request(struct spill *spill, uint64_t offset, uint64_t bytes);

/* Submits the requested reads, and does not wait. */
void spill_poll(struct spill *spill);

/* Waits for the next pieces, from one up to *count, and lends them until the next spill_request. */
bool spill_take(struct spill *spill, const buffer **pieces, uint32_t *count, sl_error *error);
