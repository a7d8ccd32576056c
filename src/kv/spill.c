#include "kv/spill.h"

#include "store/io/queue.h"

#include <stdlib.h>
#include <string.h>

struct spill_hole {
    uint64_t offset, bytes;
};

struct spill_slot {
    struct io_completion completion;
    uint64_t lead; /* the bytes before the piece, from rounding its read outward */
};

struct spill {
    struct ledger *ledger;
    uint64_t *bytes_read;
    struct temporary temporary;
    struct catalog_file file;
    struct source *source;

    uint64_t end;
    size_t records;
    /* The array has room for every record, so that dropping one cannot fail. */
    struct ARRAY_OF(struct spill_hole) holes;

    buffer *ring;
    uint64_t slot_bytes;
    uint32_t slot_count, oldest, requested;
    struct spill_slot slots[SPILL_SLOT_LIMIT];
};

static bool open_file(struct spill *spill, struct spill_options options, sl_error *error)
{
    if (!temporary_create(&spill->temporary, options.rival, error))
        return false;
    spill->end = TEMPORARY_BLOCK;
    spill->file = (struct catalog_file){.path = spill->temporary.alias, .fd = spill->temporary.fd};
    options.reading.own_files = true;
    spill->source = reader_open(&spill->file, 1, options.reading, error);
    if (spill->source && !strstr(spill->source->name, "buffered"))
        disk_enable_direct_io(spill->temporary.fd);
    return spill->source != NULL;
}

struct spill *spill_open(struct spill_options options, uint64_t slot_bytes, uint32_t slots,
                         struct ledger *ledger, sl_error *error)
{
    struct spill *spill = allocate(1, sizeof *spill, error);
    if (!spill || !ledger_charge(ledger, READER_BYTES, error)) {
        free(spill);
        return NULL;
    }
    *spill = (struct spill){ledger, options.bytes_read, .slot_bytes = slot_bytes, .slot_count = slots};
    spill->ring = ledger_map(ledger, slots * slot_bytes, error);
    if (spill->ring && open_file(spill, options, error))
        return spill;
    spill_close(spill);
    return NULL;
}

void spill_close(struct spill *spill)
{
    if (!spill)
        return;
    if (spill->source)
        spill->source->close(spill->source);
    temporary_close(&spill->temporary);
    ledger_unmap(spill->ledger, spill->ring, spill->slot_count * spill->slot_bytes);
    ledger_credit(spill->ledger, READER_BYTES);
    free(spill->holes.items);
    free(spill);
}

bool spill_put(struct spill *spill, const buffer *record, uint64_t bytes, uint64_t *offset, sl_error *error)
{
    size_t hole = 0;
    while (hole < spill->holes.count && spill->holes.items[hole].bytes != bytes)
        hole++;
    bool reused = hole < spill->holes.count;
    uint64_t span = round_up(bytes, ALIGNMENT);
    *offset = reused ? spill->holes.items[hole].offset : spill->end;
    if (!ARRAY_RESERVE(&spill->holes, spill->records + 1, error) ||
        !temporary_write(&spill->temporary, *offset, cpu_memory(record), span, error))
        return false;
    if (reused)
        spill->holes.items[hole] = spill->holes.items[--spill->holes.count];
    else
        spill->end += span;
    spill->records++;
    return true;
}

void spill_drop(struct spill *spill, uint64_t offset, uint64_t bytes)
{
    spill->holes.items[spill->holes.count++] = (struct spill_hole){offset, bytes};
    if (--spill->records)
        return;
    spill_reset(spill);
    spill->holes.count = 0;
    spill->end = TEMPORARY_BLOCK;
    temporary_empty(&spill->temporary);
}

void spill_reset(struct spill *spill)
{
    while (spill->source->in_flight)
        spill->source->wait(spill->source);
    spill->requested = 0;
}

static buffer *slot_memory(const struct spill *spill, uint32_t index)
{
    return buffer_at(spill->ring, index * spill->slot_bytes);
}

bool spill_request(struct spill *spill, uint64_t offset, uint64_t bytes)
{
    if (spill->requested == spill->slot_count)
        return false;
    uint32_t index = (spill->oldest + spill->requested++) % spill->slot_count;
    struct file_range range = {0, offset, bytes};
    spill->slots[index] = (struct spill_slot){.lead = range_lead(range)};
    spill->source->start(spill->source, range, slot_memory(spill, index), &spill->slots[index].completion);
    *spill->bytes_read += range_span(range);
    return true;
}

void spill_poll(struct spill *spill)
{
    spill->source->poll(spill->source);
}

bool spill_take(struct spill *spill, const buffer **pieces, uint32_t *count, sl_error *error)
{
    /* At most a quarter of the ring is lent, so that the rest keeps the disk busy meanwhile. */
    *count = MIN(*count, (uint32_t)divide_up(spill->slot_count, 4));
    for (uint32_t i = 0; i < *count; i++) {
        const struct spill_slot *slot = &spill->slots[spill->oldest];
        source_finish(spill->source, &slot->completion);
        int failure = slot->completion.failure;
        if (failure)
            return FAIL(error, SL_ERROR_IO,
                        "cannot read the temporary file in %s: %s; check the disk and run again",
                        spill->temporary.folder,
                        failure == FAILURE_END_OF_FILE ? "it was cut short" : strerror(failure));
        pieces[i] = buffer_at(slot_memory(spill, spill->oldest), slot->lead);
        spill->oldest = (spill->oldest + 1) % spill->slot_count;
        spill->requested--;
    }
    return true;
}
