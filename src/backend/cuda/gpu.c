#include "backend/gpu.h"

#include "backend/cuda/driver.h"
#include "base/error.h"
#include "base/os/os.h"

#include <stdio.h>
#include <stdlib.h>

enum { TRIAL_BYTES = 4 * GRANULE, TRIALS = 3 };

/* The driver does not say what it holds for a process. It is at most what all programs hold, and at most
 * this. */
static uint64_t context_allowance(const struct driver *driver)
{
    return 96 * MIB + 2 * KIB * driver->processors * driver->processor_threads;
}

static double time_copies(struct driver *driver, buffer *to, const void *from)
{
    double best = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        double start = os_seconds();
        driver->send(driver, to, from, TRIAL_BYTES);
        for (uint64_t mark = driver->mark(driver); !driver->passed(driver, mark);)
            ;
        double rate = TRIAL_BYTES / (os_seconds() - start);
        best = MAX(best, rate);
    }
    return best;
}

/* Zero if there is no memory for a trial. */
static double measure_link(struct driver *driver)
{
    double rate = 0;
    void *from = os_map(TRIAL_BYTES);
    buffer *to = driver->reserve(driver, TRIAL_BYTES);
    if (from && to && driver->map(driver, to, TRIAL_BYTES)) {
        bool pinned = driver->pin(driver, from, TRIAL_BYTES);
        rate = time_copies(driver, to, from);
        if (pinned)
            driver->unpin(driver, from);
        driver->unmap(driver, to, TRIAL_BYTES);
    }
    if (to)
        driver->unreserve(driver, to, TRIAL_BYTES);
    if (from)
        os_unmap(from, TRIAL_BYTES);
    return rate;
}

struct card *card_find(sl_error *error)
{
    struct card *card = allocate(1, sizeof *card, error);
    struct driver *driver = card ? driver_open(error) : NULL;
    if (!driver) {
        free(card);
        return NULL;
    }
    *card = (struct card){.driver = driver,
                          .name = driver->name,
                          .major = driver->major,
                          .minor = driver->minor,
                          .processors = driver->processors,
                          .memory = driver->memory,
                          .integrated = driver->integrated,
                          .context_bytes = round_up(context_allowance(driver), MIB),
                          .available = round_down(driver->memory, MIB)};
    return card;
}

bool card_start(struct card *card, sl_error *error)
{
    struct driver *driver = card->driver;
    if (!driver->start(driver, error))
        return false;
    snprintf(card->kernels, sizeof card->kernels, "%s, code for %u.%u", card->name, driver->code / 10,
             driver->code % 10);
    card->link_rate = measure_link(driver);
    uint64_t free_memory = driver->free_memory(driver);
    /* Of shared memory, the driver counts the page cache as taken. The host's budget knows better. */
    if (!card->integrated) {
        card->context_bytes =
            MIN(round_up(saturating_sub(card->memory, free_memory), MIB), card->context_bytes);
        card->available = round_down(free_memory + card->context_bytes, MIB);
    }
    return (card->link_rate > 0 && !driver->failure) ||
           FAIL(error, driver->failure ? SL_ERROR_UNSUPPORTED : SL_ERROR_MEMORY,
                "cannot use the %s: %s; close programs that use it, or use --device cpu", card->name,
                driver->failure ? driver->failure : "its memory is full");
}

struct card *card_open(sl_error *error)
{
    struct card *card = card_find(error);
    if (!card || card_start(card, error))
        return card;
    card_close(card);
    return NULL;
}

void card_close(struct card *card)
{
    if (card)
        card->driver->close(card->driver);
    free(card);
}
