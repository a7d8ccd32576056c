/* A private file for what memory has no room for. It has no name, so it goes with the process, and nothing of
 * it stays in the page cache. Pieces of it come back through a ring, in the order that they were asked for.
 * One thread uses a spill. */
#pragma once

#include "base/temporary.h"
#include "store/io/reader.h"

enum { SPILL_SLOT_LEAST = 4, SPILL_SLOT_LIMIT = 128 };

struct spill_options {
    struct reader_options reading;
    uint64_t *bytes_read;    /* a meter to add to */
    struct disk_rival rival; /* must outlive the last spill_put */
};

struct spill;

/* The ring's room for one piece, wherever in the file that lies. */
static inline uint64_t spill_slot_bytes(uint64_t piece_bytes)
{
    return round_up(piece_bytes, ALIGNMENT) + (piece_bytes % ALIGNMENT ? ALIGNMENT : 0);
}

/* Makes the file in the user's cache folder. It charges READER_BYTES and the ring to the ledger. */
struct spill *spill_open(struct spill_options options, uint64_t piece_bytes, uint32_t slots,
                         struct ledger *ledger, sl_error *error);
void spill_close(struct spill *spill);

/* Writes a record, which is a whole number of pieces in whole pages of memory, and says where. */
bool spill_put(struct spill *spill, const buffer *record, uint64_t bytes, uint64_t *offset, sl_error *error);

/* Leaves a record's place to a later one. */
void spill_drop(struct spill *spill, uint64_t offset, uint64_t bytes);

/* Forgets the pieces that were asked for. */
void spill_reset(struct spill *spill);

/* Asks for a piece of up to `piece_bytes`. False if the ring is full. */
bool spill_ask(struct spill *spill, uint64_t offset, uint64_t bytes);

/* Starts the reads that were asked for, and does not wait. */
void spill_advance(struct spill *spill);

/* Lends the next pieces, at least one and at most *count, once they are there. They stay until the next
 * spill_ask. */
bool spill_take(struct spill *spill, const buffer **pieces, uint32_t *count, sl_error *error);
