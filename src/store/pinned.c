#include "store/pinned.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/os/os.h"
#include "store/weight_index.h"

static uint64_t step_for(uint64_t most)
{
    return round_up(divide_up(MAX(most, 1), PINNED_STEPS), EXTENT);
}

bool pinned_init(struct pinned_memory *pinned, uint64_t most, struct copy_queue *copies,
                 struct ledger *ledger, sl_error *error)
{
    *pinned = (struct pinned_memory){.copies = copies, .ledger = ledger, .step = step_for(most)};
    pinned->reserved = round_up(most, pinned->step);
    pinned->memory = most ? os_map(pinned->reserved) : NULL;
    return pinned->memory || !most || FAIL_MEMORY(error);
}

uint64_t pinned_affordable(uint64_t most, uint64_t wanted, uint64_t room)
{
    uint64_t step = step_for(most);
    return MIN(divide_up(MIN(wanted, most), step), room / ledger_cost(step)) * step;
}

void pinned_resize(struct pinned_memory *pinned, uint64_t size)
{
    /* Unpin before discarding, or later copies would still use the old pages. */
    for (uint64_t at = size; at < pinned->size; at += pinned->step) {
        if (pinned->is_pinned[at / pinned->step])
            pinned->copies->unpin(pinned->copies, pinned->memory + at);
        pinned->is_pinned[at / pinned->step] = false;
    }
    if (size < pinned->size)
        os_discard(pinned->memory + size, pinned->size - size);
    pinned->ledger->used = pinned->ledger->used - ledger_cost(pinned->size) + ledger_cost(size);
    pinned->size = size;
}

void pinned_free(struct pinned_memory *pinned)
{
    if (!pinned->memory)
        return;
    pinned_resize(pinned, 0);
    os_unmap(pinned->memory, pinned->reserved);
}

uint8_t *pinned_at(struct pinned_memory *pinned, uint64_t offset, uint64_t bytes)
{
    for (uint64_t step = offset / pinned->step; step * pinned->step < offset + bytes; step++)
        if (!pinned->is_pinned[step]) {
            os_populate(pinned->memory + step * pinned->step, pinned->step);
            pinned->copies->pin(pinned->copies, pinned->memory + step * pinned->step, pinned->step);
            pinned->is_pinned[step] = true;
        }
    return pinned->memory + offset;
}

/* A copy must not cross from one pinned step into the next. Returns how much of it lies in the first. */
static uint64_t within_step(const struct pinned_memory *pinned, uint64_t offset, uint64_t bytes)
{
    return MIN(bytes, pinned->step - offset % pinned->step);
}

void pinned_send(struct pinned_memory *pinned, buffer *to, uint64_t offset, uint64_t bytes)
{
    const uint8_t *from = pinned_at(pinned, offset, bytes);
    for (uint64_t done = 0, length; done < bytes; done += length) {
        length = within_step(pinned, offset + done, bytes - done);
        pinned->copies->send(pinned->copies, buffer_at(to, done), from + done, length);
    }
}

void pinned_receive(struct pinned_memory *pinned, uint64_t offset, const buffer *from, uint64_t bytes)
{
    uint8_t *to = pinned_at(pinned, offset, bytes);
    for (uint64_t done = 0, length; done < bytes; done += length) {
        length = within_step(pinned, offset + done, bytes - done);
        pinned->copies->retrieve(pinned->copies, to + done, buffer_at(from, done), length);
    }
}
